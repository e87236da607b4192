"""Arrays as an operator sees them: a shape, strides and a type, but no data.

Shape letters, used everywhere:
N images, R rows (boxes) per image, C classes, A anchors per cell, H and W a feature map's size,
D numbers per box (4, or 5 if rotated), E extra channels, K or M output rows per image.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np


class DType(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT64 = 3
    INT32 = 4
    INT64 = 5


ITEM_SIZES = (4, 2, 2, 8, 4, 8)
DTYPES_BY_NAME = {dtype.name.lower(): dtype for dtype in DType}


class NeedsCopy(Exception):
    """Strides cannot express the view. The caller makes the inputs contiguous and tries again."""


class View(NamedTuple):
    """Element [image, row, class, item] of an operand lies at `offset` plus the indices times these strides."""

    operand: "Operand"
    image_stride: int
    row_stride: int
    class_stride: int
    item_stride: int


class Operand(NamedTuple):
    """One array of a call. `source` is its position among the call's arrays, or a constant's own values."""

    name: str
    source: int | np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, as is `offset`
    dtype: DType
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def split(self, axis: int, outer: int, inner: int) -> "Operand":
        """Split one axis in two."""
        stride = self.strides[axis]
        return self._with_axes(axis, axis + 1, (outer, inner), (stride * inner, stride))

    def merge(self, axis: int) -> "Operand":
        """Merge an axis with the next."""
        outer, inner = self.shape[axis : axis + 2]
        outer_stride, inner_stride = self.strides[axis : axis + 2]
        if outer_stride != inner * inner_stride:
            if inner == 1:
                inner_stride = outer_stride
            elif outer != 1 and all(self.shape):
                raise NeedsCopy
        return self._with_axes(axis, axis + 2, (outer * inner,), (inner_stride,))

    def narrow(self, axis: int, start: int, length: int) -> "Operand":
        return self._with_axes(axis, axis + 1, (length,), (self.strides[axis],), start * self.strides[axis])

    def unsqueeze(self) -> "Operand":
        """Add a leading axis of size 1."""
        return self._with_axes(0, 0, (1,), (0,))

    def without_unit_axes(self, ndim: int) -> "Operand":
        """Drop the axes after the first `ndim`, if all have size 1."""
        if all(size == 1 for size in self.shape[ndim:]):
            return self._with_axes(ndim, self.ndim, (), ())
        return self

    def view(self, axes: str) -> View:
        """Name each axis: `n` image, `r` row, `c` class, `i` item. Unnamed roles and axes of size 1 broadcast."""
        named = {
            axis: 0 if stride == 0 or size == 1 else stride  # torch traces with no strides, and maybe unknown sizes
            for axis, size, stride in zip(axes, self.shape, self.strides, strict=True)
        }
        return View(self, named.get("n", 0), named.get("r", 0), named.get("c", 0), named.get("i", 0))

    def _with_axes(
        self, start: int, stop: int, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0
    ) -> "Operand":
        shape = self.shape[:start] + shape + self.shape[stop:]
        strides = self.strides[:start] + strides + self.strides[stop:]
        return Operand(self.name, self.source, shape, strides, self.dtype, self.offset + skip)


def constant(name: str, values: object) -> Operand:
    """Wrap float values that come from a parameter. They reach the device once per plan."""
    array = np.array(values, np.float32)
    return Operand(name, array, array.shape, tuple(stride // 4 for stride in array.strides), DType.FLOAT32)
