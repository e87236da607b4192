"""The seam between the engine and an array library: all that the engine asks of a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from boxsieve.core.engine import Array, ArrayKey
from boxsieve.core.operand import DType

# Kernel name, grid x, grid y, threads per block, and the bytes of the kernel's one argument.
Launch: TypeAlias = tuple[str, int, int, int, bytes]


class Strided(NamedTuple):
    """An array as plain numbers, whichever library made it. `owner` keeps its memory alive."""

    address: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    item_size: int
    owner: object


def packed_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    """Return the byte strides of C order."""
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return tuple(reversed(strides))


class Device(Protocol):
    """One array library on one GPU. Everything happens on that library's current stream."""

    index: int

    def owns(self, array: Array) -> bool:
        """Return whether the array is one of this library's on this GPU."""

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        """As `Space.inspect`, for an array that the device owns. The layout includes the address's misalignment."""

    def strided(self, array: Array) -> Strided: ...

    def stream(self) -> int: ...

    def selected(self) -> AbstractContextManager[object]:
        """Make this GPU the thread's current one, within a `with` block."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        """Return a new array and its address. Like `allocate`, it raises `MemoryError` when the GPU is full."""

    def allocate(self, size: int) -> tuple[object, int]:
        """Return an owner and an address. Once the owner is dropped, later work on the stream may reuse the bytes."""

    def upload(self, data: np.ndarray) -> tuple[object, int]:
        """Copy bytes to new memory, without waiting for the stream. The caller may change `data` at once."""

    def store(self, data: np.ndarray) -> tuple[object, int]:
        """Copy bytes to new memory that any stream may read, and wait until they are there."""

    def download(self, address: int, size: int) -> np.ndarray:
        """Wait for the stream and return bytes."""

    def launch(self, launches: Sequence[Launch], scratch: object = None, constants: object = None) -> None:
        """Queue kernels. If a graph captures them, the memory of `scratch` and `constants` stays valid for it."""

    def synchronize(self) -> None: ...


class ServingDevice(Device, Protocol):
    """What a model instance asks beyond that. None of it waits for the stream."""

    def use_own_stream(self) -> None:
        """Leave the default stream, on which TensorRT would wait for every execution."""

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, int]:
        """As `empty`, of any type. Like `allocate`'s, the address is a multiple of 256."""

    def copy(self, target: int, source: int, size: int, owner: object) -> None:
        """Copy bytes to the GPU, from either side. The source's `owner` is held until the next `synchronize`."""

    def pinned(self, size: int) -> np.ndarray:
        """Return host bytes that `copy` reads without the driver's own staging, which waits."""

    def mark(self) -> Any:
        """Note the time at which the stream gets here."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """Of two marks that the stream has passed."""

    def fetch(self, address: int, size: int) -> np.ndarray:
        """Return host bytes, which hold the GPU's only after the next `synchronize`."""
