"""A hashed grid of kept boxes, with a chain in each bucket. It has one cell size and no bounds.

It takes only what it serves in constant time: a box that reaches few cells, none of which is full.
"""

import math

import numpy as np
from numba import float64, int64

from boxsieve.cpu.arithmetic import clamp, maximum, minimum
from boxsieve.cpu.chains import append, chain_parts, fills_blocks, older_block, open_cursor
from boxsieve.cpu.chunk import CHUNK, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Lanes,
    Pointer,
    absolute,
    address_of,
    bit_length,
    bits,
    lowest_bit,
    out_of_line,
    pointer,
    prefetch,
    splat,
    where,
)
from boxsieve.cpu.keys import key_score, make_key, sort_keys
from boxsieve.cpu.memory import Record, lanes_at, take, take_zeros
from boxsieve.cpu.metric import Geometry, is_regular
from boxsieve.cpu.overlap import AREA, ROTATED_FIELDS, X1, X2, Y1, Y2, block_bounds

# Cell (column, line) lies in bucket `(line * stride + column) & mask`. A scale is cells per unit of length.
GRID = np.dtype([("buckets", "i8"), ("mask", "i8"), ("stride", "i8"), ("scale_x", "f4"), ("scale_y", "f4")], align=True)
MOST_CELLS = 16  # that one box may reach
_BLOCKS_PER_BUCKET = 16
_BOXES_PER_CELL = 3  # when a grid is built
_FARTHEST_CELL = 2.0**30
_GOLDEN_RATIO = 0.6180339887  # as the stride's share of the buckets, it keeps neighbouring lines furthest apart
_FEWEST_SAMPLES = 64
_BOXES_PER_SAMPLE = 32  # so that many small clusters each have some


@inlined
def _cell(coordinate: np.float32, scale: np.float32) -> int:
    return int64(min(max(coordinate * scale, np.float32(-_FARTHEST_CELL)), np.float32(_FARTHEST_CELL)))


@inlined
def _bucket(grid: Record, position: int) -> Pointer:
    return pointer(grid.buckets, np.int64) + (position & grid.mask)


@inlined
def _reached_cells(grid: Record, box: Pointer, reach: np.float32, shape: Geometry) -> tuple[int, int, int]:
    """Return the first cell and the counts along x and y, which are 0 if the grid is of no use for this box."""
    x, y = box[X1 * WIDTH], box[Y1 * WIDTH]
    w, h = (box[X2 * WIDTH] - x) + shape.pixel, (box[Y2 * WIDTH] - y) + shape.pixel
    if not is_regular(w, h, box[AREA * WIDTH], shape):
        return 0, 0, 0
    near, far = np.float32(0.5) - reach, np.float32(0.5) + reach
    left, top = _cell(x + w * near, grid.scale_x), _cell(y + h * near, grid.scale_y)
    if reach == 0:
        return top * grid.stride + left, 1, 1
    across, down = _cell(x + w * far, grid.scale_x) - left + 1, _cell(y + h * far, grid.scale_y) - top + 1
    return (top * grid.stride + left, across, down) if across * down <= MOST_CELLS else (0, 0, 0)


@inlined
def add_to_grid(grid: Record, box: Pointer, shape: Geometry, workspace: Record) -> bool:
    """Return whether every cell that the box reaches now holds it."""
    first, across, down = _reached_cells(grid, box, shape.kept_reach, shape)
    column = 0
    for _ in range(across * down):  # one loop ends on fewer mispredicted branches than two
        bucket = _bucket(grid, first + column)
        if fills_blocks(bucket[0], _BLOCKS_PER_BUCKET):
            return False
        bucket[0] = append(bucket[0], box, shape.rotated, workspace)
        ends_line = -int64(column + 1 == across)
        first, column = first + (grid.stride & ends_line), column + 1 & ~ends_line
    return down != 0


@inlined
def open_cells(grid: Record, box: Pointer, candidate: int, shape: Geometry, cursors: Pointer, count: int) -> int:
    """Open a cursor on each cell that a candidate reaches, or on none if the grid cannot serve it. Return the count."""
    first, across, down = _reached_cells(grid, box, shape.candidate_reach, shape)
    if across * down == 1:
        prefetch(_bucket(grid, first))
        return open_cursor(cursors, count, _bucket(grid, first), box, candidate)
    for line in range(down):
        for column in range(across):
            count = open_cursor(cursors, count, _bucket(grid, first + line * grid.stride + column), box, candidate)
    return count


@inlined
def _eight_cells(coordinates: Lanes, scale: np.float32) -> Lanes:
    return clamp(coordinates * scale, -_FARTHEST_CELL, _FARTHEST_CELL)


@compiled
def open_centre_cells(
    grid: Record, boxes: Pointer, candidates: int, cells: Pointer, shape: Geometry, cursors: Pointer, count: int
) -> tuple[int, int]:
    """As `open_cells`, for many candidates without reach. It finds their cells eight at a time.

    Return the bits of those that it served, which are the regular ones, and the new count.
    """
    out_of_line()
    columns, lines, numbers, served = cells, cells + CHUNK, pointer(cells + 2 * CHUNK, np.int32), 0
    for first in range(0, bit_length(candidates), WIDTH):
        eight = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS))
        w, h = (eight.x2 - eight.x1) + shape.pixel, (eight.y2 - eight.y1) + shape.pixel
        lanes_at(columns + first)[0] = _eight_cells(eight.x1 + w * 0.5, grid.scale_x)
        lanes_at(lines + first)[0] = _eight_cells(eight.y1 + h * 0.5, grid.scale_y)
        served |= bits(is_regular(w, h, eight.area, shape)) << first
    served = left = served & candidates
    buckets, stride, mask = pointer(grid.buckets, np.int64), grid.stride, grid.mask
    for index in range(CHUNK):
        numbers[index] = np.int32(lines[index]) * stride + np.int32(columns[index]) & mask
    while left:
        index = lowest_bit(left)
        left &= left - 1
        bucket = buckets + numbers[index]
        prefetch(bucket)
        count = open_cursor(cursors, count, bucket, slot(boxes, ROTATED_FIELDS, index), index)
    return served, count


@inlined
def _sample_count(count: int) -> int:
    return max(_FEWEST_SAMPLES, count // _BOXES_PER_SAMPLE)


@compiled
def _sample_axis(
    chain: int, count: int, low_field: int, centres: Pointer, shape: Geometry, workspace: Record
) -> tuple[float, float]:
    """Return a large and a very large size along one axis, and write sampled centres in units of the first."""
    mark, samples = workspace.top, _sample_count(count)
    sizes, block, blocks, passed = take(workspace, samples, np.int64), chain_parts(chain)[0], count // WIDTH, 0
    for sample in range(samples):
        while (passed + 1) * samples <= sample * blocks:
            block, passed = older_block(block), passed + 1
        box = pointer(block, np.float32) + sample * 3 % WIDTH
        low, high = box[low_field * WIDTH], box[(low_field + 2) * WIDTH]
        centres[sample] = low * np.float32(0.5) + high * np.float32(0.5)
        sizes[sample] = make_key((high - low) + shape.pixel, sample)
    sort_keys(sizes, samples, workspace)
    large, very_large = key_score(sizes[samples // 4]), key_score(sizes[samples // 20])
    for sample in range(samples):
        centres[sample] /= large
    workspace.top = mark
    return float64(large), float64(very_large)


@inlined
def _occupied_area(xs: Pointer, ys: Pointer, samples: int, workspace: Record) -> float:
    """Estimate it from some samples' nearest neighbours, so that the space between clusters does not count."""
    distances, keys = take(workspace, _FEWEST_SAMPLES, np.float32), take(workspace, _FEWEST_SAMPLES, np.int64)
    for first in range(0, _FEWEST_SAMPLES, WIDTH):
        start = first * samples // _FEWEST_SAMPLES
        x, y, nearest = lanes_at(xs + start)[0], lanes_at(ys + start)[0], splat(math.inf)
        for other in range(samples):
            distance = maximum(absolute(x - xs[other]), absolute(y - ys[other]))
            nearest = minimum(where(distance > 0.0, distance, math.inf), nearest)
        lanes_at(distances + first)[0] = nearest
    for index in range(_FEWEST_SAMPLES):
        keys[index] = make_key(distances[index], index)
    sort_keys(keys, int64(_FEWEST_SAMPLES), workspace)
    side = 2.0 * key_score(keys[_FEWEST_SAMPLES // 4])
    return side * side * samples / math.log(4)  # such a square is empty one time in four


@inlined
def _scale(side: float, large: float, very_large: float, reach: float) -> float:
    """Hold `side`, which is in units of `large`, to a few boxes at most, and to most reaches unless that crowds it."""
    side, reached = min(side * large, very_large * max(1.0, 2.0 * reach) * 4), large * 2.0 * reach
    side = max(side, min(reached, side * 2), reached / 2)
    return 1 / side if 1e-20 < side < 1e30 else 1.0  # also for NaN


@compiled
def reset_grid(grid: Record, chain: int, count: int, shape: Geometry, workspace: Record) -> None:
    """Make it an empty grid that suits the `count` boxes of a chain."""
    out_of_line()
    mark, cells, samples = workspace.top, count / _BOXES_PER_CELL, _sample_count(count)
    xs, ys = take(workspace, samples, np.float32), take(workspace, samples, np.float32)
    w, very_wide = _sample_axis(chain, count, int64(X1), xs, shape, workspace)
    h, very_high = _sample_axis(chain, count, int64(Y1), ys, shape, workspace)
    side = (_occupied_area(xs, ys, samples, workspace) / cells) ** 0.5
    workspace.top = mark
    grid.scale_x = _scale(side, w, very_wide, float64(shape.kept_reach))
    grid.scale_y = _scale(side, h, very_high, float64(shape.kept_reach))
    # Spare buckets keep cells apart. But sparse boxes, which would have a block each, are better off sharing.
    is_sparse = side * side * w * h * grid.scale_x * grid.scale_y > 4
    buckets = (1 if is_sparse else 2) << bit_length(count // 2)
    grid.buckets = address_of(take_zeros(workspace, buckets, np.int64))
    grid.mask, grid.stride = buckets - 1, int64(buckets * _GOLDEN_RATIO) | 1
