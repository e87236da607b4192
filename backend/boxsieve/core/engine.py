"""The interface between operators and the two engines."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from boxsieve.core.operand import DType
from boxsieve.core.plan import Plan

Array: TypeAlias = Any  # a NumPy, CuPy or torch array, or anything else that speaks DLPack
ArrayKey: TypeAlias = tuple[Any, ...]  # an array's shape, then whatever stands for its strides and type


class Survivors(Protocol):
    """The result of select, decode, suppress and limit. It stays where the engine left it."""

    def total(self) -> int:
        """Return the rows that `Placement.TRIMMED` needs, placeholders included. Waits for the device."""

    def candidates(self) -> int:
        """Return how many pairs were selected, `top_k` applied, in the whole call. Waits for the device."""

    def pack(self, table: bytearray) -> None:
        """Write every element of the outputs. `table` is the searched one, now with output addresses."""


class Engine(Protocol):
    """`table` holds the bound records of all `plans`, in order. A TRIMMED plan comes alone."""

    def run(self, plans: Sequence[Plan], table: bytearray) -> Survivors:
        """Search and pack, without waiting for the device."""

    def search(self, plans: Sequence[Plan], table: bytearray) -> Survivors:
        """Do everything but pack, so that outputs can be sized from the count."""

    def decode(self, plans: Sequence[Plan], table: bytearray) -> None:
        """Run plans of `Placement.EVERY_BOX`: decode each pair, and drop none.

        Column 0 gets the boxes in (image, row, class) order. Column 1 has `width` entries, one per row
        of `image_info`, and counts the rows that used it. A row uses the entry that its label names,
        clamped, or without labels that of its image.
        """


class Space(Protocol):
    """Where a call's arrays live: one array library on one device. Equal spaces are the same object."""

    engine: Engine
    is_host: bool

    def adopt(self, array: Array) -> Array:
        """Return the array as one of this space: itself, a DLPack view of it, or an upload."""

    def constant(self, values: np.ndarray) -> Array:
        """Adopt values that a plan keeps. They are ready for later calls on any stream."""

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        """Return the array's key and its address. Runs on every call."""

    def describe(self, array: Array) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        """Return the shape, the strides in elements and the type's NumPy name. May raise `NeedsCopy`."""

    def contiguous(self, array: Array) -> Array: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        """Return a new array and its address."""

    def to_numpy(self, array: Array) -> np.ndarray: ...
