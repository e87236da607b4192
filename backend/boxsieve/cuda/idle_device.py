"""A device that does nothing, for measuring what a call costs in Python and what it asks of a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from boxsieve.core.engine import Array, ArrayKey
from boxsieve.core.operand import ITEM_SIZES, DType
from boxsieve.cuda.device import Launch, Strided
from boxsieve.cuda.spaces import SPACE_FINDERS, CudaSpace

_ADDRESS = 1 << 40


class IdleArray(NamedTuple):
    """An array with no memory. Operators take it for one on a GPU."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...] = ()
    dtype: str = ""
    item_size: int = 0

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0


def idle_array(like: np.ndarray) -> IdleArray:
    return IdleArray(like.shape, like.strides, like.dtype.name, like.itemsize)


class IdleDevice:
    """`launches` and `scratch_bytes` are those of the latest call. Downloads are all zeros."""

    index = 0
    launches: Sequence[Launch] = ()
    scratch_bytes = 0

    def owns(self, array: Array) -> bool:
        return type(array) is IdleArray

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        return array, _ADDRESS

    def strided(self, array: Array) -> Strided:
        return Strided(_ADDRESS, array.shape, array.byte_strides, array.dtype, array.item_size, None)

    def stream(self) -> int:
        return 0

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        return IdleArray(shape, item_size=ITEM_SIZES[dtype]), _ADDRESS

    def allocate(self, size: int) -> tuple[object, int]:
        self.scratch_bytes = size
        return None, _ADDRESS

    def upload(self, data: np.ndarray) -> tuple[object, int]:
        return None, _ADDRESS

    store = upload

    def download(self, address: int, size: int) -> np.ndarray:
        return np.zeros(size, np.uint8)

    def launch(self, launches: Sequence[Launch], scratch: object = None, constants: object = None) -> None:
        self.launches = launches

    def synchronize(self) -> None:
        pass


IDLE_DEVICE = IdleDevice()
IDLE_SPACE = CudaSpace(IDLE_DEVICE)
SPACE_FINDERS[IdleArray] = lambda array: IDLE_SPACE
