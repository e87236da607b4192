"""Decoding candidates a chunk at a time, so that only visited boxes are read and their cache misses overlap."""

from typing import NamedTuple

import numpy as np
from numba import int64

from boxsieve.core.job import Clip, Coding, Shape
from boxsieve.core.operand import DType
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.decode import (
    ANCHOR,
    BOX,
    NUMBER_FIELDS,
    OUTPUT_FIELDS,
    VARIANCE,
    ImageInfo,
    decode_rotated,
    decode_upright,
)
from boxsieve.cpu.intrinsics import WIDTH, Pointer, load_four_of_each, out_of_line, pointer, prefetch
from boxsieve.cpu.keys import indexing, key_class, key_row
from boxsieve.cpu.memory import Record, lanes_at, take
from boxsieve.cpu.metric import write_rotated_bounds
from boxsieve.cpu.overlap import ROTATED_FIELDS
from boxsieve.cpu.views import read_float, read_item

CHUNK = 64  # one bit each in an int64
_FEWEST_TO_PREFETCH = 16384  # fewer boxes stay in the cache


class Image(NamedTuple):
    """One image of a job, and the rows that take part."""

    number: int
    first_row: int
    rows: int


class Chunk(NamedTuple):
    """The caller fills `rows` and `classes`. The last three are blocks of eight candidates."""

    rows: Pointer
    classes: Pointer
    offsets: Pointer
    numbers: Pointer
    boxes: Pointer
    outputs: Pointer


@inlined
def new_chunk(workspace: Record) -> Chunk:
    return Chunk(
        take(workspace, CHUNK, np.int32),
        take(workspace, CHUNK, np.int32),
        take(workspace, CHUNK, np.int64),
        take(workspace, CHUNK * NUMBER_FIELDS, np.float32),
        take(workspace, CHUNK * ROTATED_FIELDS, np.float32),
        take(workspace, CHUNK * OUTPUT_FIELDS, np.float32),
    )


@inlined
def slot(blocks: Pointer, fields: int, index: int) -> Pointer:
    """Point at the first field of entry `index`. Its next field is `WIDTH` floats on."""
    return blocks + ((index & -WIDTH) * fields + (index & (WIDTH - 1)))


@compiled
def image_info(rule: Record, index: int) -> ImageInfo:
    view, one = rule.image_info, np.float32(1)
    if rule.clip == Clip.NONE:
        return ImageInfo(one, one, one)
    scale = one if rule.clip == Clip.EXACT else read_item(view, index, 2)
    return ImageInfo(read_item(view, index, 0), read_item(view, index, 1), scale)


@compiled
def _gather(view: Record, image: Image, chunk: Chunk, count: int, first_field: int, items: int) -> None:
    out_of_line()
    row_stride, class_stride, item_stride = view.row_stride, view.class_stride, view.item_stride
    start, offsets = image.number * view.image_stride + image.first_row * row_stride, chunk.offsets
    for index in range(count):
        offsets[index] = start + chunk.rows[index] * row_stride + chunk.classes[index] * class_stride
    numbers, floats = chunk.numbers + first_field * WIDTH, pointer(view.address, np.float32)
    if view.dtype != DType.FLOAT32 or items != 4:
        for index in range(count):
            for item in range(items):
                slot(numbers, NUMBER_FIELDS, index)[item * WIDTH] = read_float(
                    view, offsets[index] + item * item_stride
                )
    elif item_stride == 1:
        for first in range(0, count, WIDTH):
            block = lanes_at(numbers + first * NUMBER_FIELDS)
            block[0], block[1], block[2], block[3] = load_four_of_each(floats, offsets + first)
    else:
        for index in range(count):
            source, target = floats + offsets[index], slot(numbers, NUMBER_FIELDS, index)
            for item in range(4):
                target[item * WIDTH] = source[item * item_stride]


@inlined
def _prefetch_view(job: Record, view: Record, image: Image, keys: Pointer, count: int) -> None:
    boxes = (image.rows if view.row_stride else 1) * (job.level.classes if view.class_stride else 1)
    if boxes < _FEWEST_TO_PREFETCH or view.dtype != DType.FLOAT32:
        return
    row_stride, class_stride, item_stride, layout = view.row_stride, view.class_stride, view.item_stride, indexing(job)
    floats = pointer(view.address, np.float32) + (image.number * view.image_stride + image.first_row * row_stride)
    for index in range(count):
        first = floats + (key_row(keys[index], layout) * row_stride + key_class(keys[index], layout) * class_stride)
        prefetch(first)
        if item_stride > 1:
            for item in range(1, 4):
                prefetch(first + item * item_stride)


@compiled
def prefetch_boxes(job: Record, image: Image, keys: Pointer, count: int) -> None:
    """Start reading the next chunk's numbers, which lie scattered, while this chunk is suppressed."""
    out_of_line()
    _prefetch_view(job, job.level.boxes, image, keys, count)
    _prefetch_view(job, job.level.anchors, image, keys, count)
    _prefetch_view(job, job.level.variances, image, keys, count)


@compiled
def _shift_anchors(level: Record, upright: bool, chunk: Chunk, count: int) -> None:
    out_of_line()
    width, reciprocal = level.grid_width, 1.0 / level.grid_width
    xs = pointer(chunk.offsets, np.float32)  # free between gathers
    ys = xs + CHUNK
    for index in range(count):  # an integer division would not vectorise
        y = np.int32((chunk.rows[index] + 0.5) * reciprocal)
        xs[index], ys[index] = np.int32(chunk.rows[index] - y * width), y
    for first in range(0, count, WIDTH):
        shift_x, shift_y = lanes_at(xs + first)[0] * level.grid_stride_x, lanes_at(ys + first)[0] * level.grid_stride_y
        anchor = lanes_at(chunk.numbers + first * NUMBER_FIELDS) + ANCHOR
        for corner in range(2 if upright else 1):
            anchor[2 * corner] += shift_x
            anchor[2 * corner + 1] += shift_y


@compiled
def decode_chunk(job: Record, image: Image, info: ImageInfo, chunk: Chunk, count: int) -> int:
    """Decode the first `count` candidates, and return a bit for each that is not dropped."""
    out_of_line()
    level, rule, wanted = job.level, job.decode, -1 if count == CHUNK else (1 << count) - 1
    if level.boxes.address == 0:
        return wanted
    padded = (count + WIDTH - 1) & -WIDTH
    for index in range(count, padded):
        chunk.rows[index], chunk.classes[index] = chunk.rows[0], chunk.classes[0]
    upright = rule.box_shape == Shape.UPRIGHT
    items = int64(4 if upright or rule.coding == Coding.ANGLE_APART else 5 if rule.box_shape == Shape.ROTATED else 6)
    _gather(level.boxes, image, chunk, padded, int64(BOX), items)
    if level.anchors.address:
        _gather(level.anchors, image, chunk, padded, int64(ANCHOR), items)
        if level.grid_width:
            _shift_anchors(level, upright, chunk, padded)
    if level.variances.address:
        _gather(level.variances, image, chunk, padded, int64(VARIANCE), items)
    valid = 0
    for first in range(0, padded, WIDTH):
        numbers = lanes_at(chunk.numbers + first * NUMBER_FIELDS)
        block, output = lanes_at(chunk.boxes + first * ROTATED_FIELDS), lanes_at(chunk.outputs + first * OUTPUT_FIELDS)
        if upright:
            valid |= decode_upright(rule, numbers, level.variances.address != 0, info, block, output) << first
        else:
            valid |= decode_rotated(rule, numbers, info, block, output) << first
            write_rotated_bounds(job.suppress, block)
    return valid & wanted
