"""Reading a table's views, whatever their element type."""

import numpy as np
from numba import int64

from boxsieve.core.operand import DType
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import out_of_line, pointer, reinterpret
from boxsieve.cpu.memory import Record


@inlined
def half_to_float(half: int) -> np.float32:
    magnitude = (half & 0x7FFF) << 13
    rebias = 224 << 23 if magnitude >= 0x1F << 23 else 112 << 23
    normal = reinterpret(np.int32(magnitude + rebias), np.float32)
    value = np.float32(np.int32(half & 0x3FF)) * np.float32(2.0**-24) if magnitude < 1 << 23 else normal
    return -value if half & 0x8000 else value


@compiled
def _read_converted(view: Record, offset: int) -> np.float32:
    out_of_line()
    if view.dtype == DType.FLOAT16:
        return half_to_float(int64(pointer(view.address, np.uint16)[offset]))
    if view.dtype == DType.BFLOAT16:
        return reinterpret(np.int32(int64(pointer(view.address, np.uint16)[offset]) << 16), np.float32)
    if view.dtype == DType.FLOAT64:
        return np.float32(pointer(view.address, np.float64)[offset])
    if view.dtype == DType.INT32:
        return np.float32(pointer(view.address, np.int32)[offset])
    return np.float32(pointer(view.address, np.int64)[offset])


@inlined
def read_float(view: Record, offset: int) -> np.float32:
    return pointer(view.address, np.float32)[offset] if view.dtype == DType.FLOAT32 else _read_converted(view, offset)


@compiled
def read_integer(view: Record, offset: int) -> int:
    """Floats are read as float32, held within 2**62 and truncated. NaN gives 0."""
    if view.dtype == DType.INT32:
        return int64(pointer(view.address, np.int32)[offset])
    if view.dtype == DType.INT64:
        return pointer(view.address, np.int64)[offset]
    value = read_float(view, offset)
    return int64(min(max(value, -(2.0**62)), 2.0**62)) if value == value else 0


@inlined
def row_offset(view: Record, image: int, row: int) -> int:
    return image * view.image_stride + row * view.row_stride


@inlined
def read_item(view: Record, image: int, item: int) -> np.float32:
    return read_float(view, image * view.image_stride + item * view.item_stride)
