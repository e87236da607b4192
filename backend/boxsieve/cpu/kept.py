"""The kept boxes of one group, arranged so that a candidate is compared with few of them.

A chain is a linked list of blocks: the address of the newest, plus how many of its lanes are in use.
A small group is one chain. A large one also has a grid with a chain per cell.
"""

import numpy as np
from numba import float64, int64

from boxsieve.cpu.arithmetic import clamp
from boxsieve.cpu.chunk import slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Lanes,
    Pointer,
    address_of,
    bit_length,
    bits,
    floor,
    lowest_bit,
    out_of_line,
    pointer,
    prefetch,
    splat,
)
from boxsieve.cpu.keys import key_score, make_key, sort_keys
from boxsieve.cpu.memory import Record, lanes_at, take, take_zeros
from boxsieve.cpu.metric import Geometry, has_plain_area, is_regular
from boxsieve.cpu.overlap import (
    AREA,
    ROTATED_FIELDS,
    UPRIGHT_FIELDS,
    X1,
    X2,
    Y1,
    Y2,
    block_bounds,
)

_AXIS = np.dtype([("origin", "f4"), ("scale", "f4"), ("last", "f4"), ("cells", "i4")], align=True)
GROUP = np.dtype(
    [
        ("all", "i8"),
        ("wide", "i8"),
        ("cells", "i8"),
        ("count", "i8"),
        ("regrid_at", "i8"),
        ("has_odd_area", "?"),
        ("x", _AXIS),
        ("y", _AXIS),
    ],
    align=True,
)
# A candidate's place in a chain that it is scanning.
CURSOR = np.dtype([("block", "i8"), ("box", "i8"), ("candidate", "i8")], align=True)
_FIRST_GRID = 128
_GRID_GROWTH = 3
_BOXES_PER_CELL = 2  # when a grid is built
_LARGEST_GRID = 2**24  # cells, so that float32 can number them
_MOST_CELLS = 16  # a kept box that reaches more is `wide`; a candidate that does scans `all`
MOST_CURSORS = _MOST_CELLS + 1  # of one candidate
_SAMPLES = 64
_USED = 15


@inlined
def new_group(bound: np.float32, workspace: Record) -> int:
    group = take(workspace, 1, GROUP)
    record = group[0]
    record.all = record.wide = record.cells = record.count = record.has_odd_area = 0
    record.regrid_at = _FIRST_GRID if bound >= 0 else -1  # below 0, even disjoint boxes suppress
    return address_of(group)


@inlined
def chain_parts(chain: int) -> tuple[int, int]:
    """Return the newest block and how many of its lanes are in use."""
    return chain & ~_USED, chain & _USED


@inlined
def older_block(block: int) -> int:
    return pointer(block, np.int64)[-1]


@inlined
def _append(chain: int, box: Pointer, rotated: bool, workspace: Record) -> int:
    fields, (block, used) = ROTATED_FIELDS if rotated else UPRIGHT_FIELDS, chain_parts(chain)
    if 0 < used < WIDTH:
        target = pointer(block, np.float32) + used
        for field in range(UPRIGHT_FIELDS):
            target[field * WIDTH] = box[field * WIDTH]
        for field in range(UPRIGHT_FIELDS, fields):
            target[field * WIDTH] = box[field * WIDTH]
        return chain + 1
    fresh = lanes_at(take(workspace, (fields + 1) * WIDTH, np.float32)) + 1
    pointer(fresh, np.int64)[-1] = block
    for field in range(fields):
        fresh[field] = splat(box[field * WIDTH])  # unused lanes repeat the first, so they need no mask
    return address_of(fresh) + 1


@inlined
def _cell(axis: Record, coordinate: np.float32) -> int:
    return int64(min(max((coordinate - axis.origin) * axis.scale, np.float32(0)), axis.last))


@inlined
def _eight_cells(axis: Record, coordinates: Lanes) -> Lanes:
    return floor(clamp((coordinates - axis.origin) * axis.scale, 0.0, axis.last))


@inlined
def _size(box: Pointer, shape: Geometry) -> tuple[np.float32, np.float32]:
    return (box[X2 * WIDTH] - box[X1 * WIDTH]) + shape.pixel, (box[Y2 * WIDTH] - box[Y1 * WIDTH]) + shape.pixel


@inlined
def _reached_cells(group: Record, box: Pointer, reach: np.float32, shape: Geometry) -> tuple[int, int, int]:
    """Return the first cell and the counts along x and y, which are 0 if the grid is of no use for this box."""
    (w, h), x, y = _size(box, shape), box[X1 * WIDTH], box[Y1 * WIDTH]
    if not is_regular(w, h, box[AREA * WIDTH], shape):
        return 0, 0, 0
    near, far = np.float32(0.5) - reach, np.float32(0.5) + reach
    left, top = _cell(group.x, x + w * near), _cell(group.y, y + h * near)
    if reach == 0:
        return top * group.x.cells + left, 1, 1
    across, down = _cell(group.x, x + w * far) - left + 1, _cell(group.y, y + h * far) - top + 1
    return (top * group.x.cells + left, across, down) if across * down <= _MOST_CELLS else (0, 0, 0)


@inlined
def _add_cursor(cursors: Pointer, count: int, chain: Pointer, box: Pointer, candidate: int) -> int:
    cursor = cursors[count]
    cursor.block, cursor.box, cursor.candidate = address_of(chain), address_of(box), candidate
    return count + 1


@inlined
def open_cursors(group: Pointer, box: Pointer, candidate: int, shape: Geometry, cursors: Pointer, count: int) -> int:
    """Append the chains that hold every kept box which might suppress this one. `start_cursor` reads them."""
    record, all_and_wide = group[0], pointer(group, np.int64)
    first, across, down = _reached_cells(record, box, shape.candidate_reach, shape) if record.cells else (0, 0, 0)
    if down == 0:
        return _add_cursor(cursors, count, all_and_wide, box, candidate)
    cells = pointer(record.cells, np.int64) + first
    if across * down == 1:
        prefetch(cells)
        count = _add_cursor(cursors, count, cells, box, candidate)
    else:
        for line in range(down):
            for column in range(across):
                count = _add_cursor(cursors, count, cells + (line * record.x.cells + column), box, candidate)
    return _add_cursor(cursors, count, all_and_wide + 1, box, candidate) if record.wide else count


@compiled
def open_cursors_at_centres(
    group: Pointer, boxes: Pointer, candidates: int, cells: Pointer, shape: Geometry, cursors: Pointer, count: int
) -> tuple[int, int]:
    """As `open_cursors`, for a grid and many candidates without reach. It finds their cells eight at a time.

    Return the bits of those that it listed, which are the regular ones, and the new count.
    """
    out_of_line()
    record, listed = group[0], 0
    for first in range(0, bit_length(candidates), WIDTH):
        eight = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS))
        w, h = (eight.x2 - eight.x1) + shape.pixel, (eight.y2 - eight.y1) + shape.pixel
        column, line = _eight_cells(record.x, eight.x1 + w * 0.5), _eight_cells(record.y, eight.y1 + h * 0.5)
        lanes_at(cells + first)[0] = line * record.x.cells + column
        listed |= bits(is_regular(w, h, eight.area, shape)) << first
    listed = left = listed & candidates
    grid, has_wide = pointer(record.cells, np.int64), record.wide != 0
    while left:
        index = lowest_bit(left)
        left &= left - 1
        box, cell = slot(boxes, ROTATED_FIELDS, index), grid + int64(cells[index])
        prefetch(cell)
        count = _add_cursor(cursors, count, cell, box, index)
        if has_wide:
            count = _add_cursor(cursors, count, pointer(group, np.int64) + 1, box, index)
    return listed, count


@inlined
def start_cursor(cursor: Record) -> bool:
    """Go to the chain's newest block, if it has one. As a step of its own, the cache misses of a large grid overlap."""
    block = cursor.block = chain_parts(pointer(cursor.block, np.int64)[0])[0]
    for cache_line in range(3):
        prefetch(pointer(block, np.float32) + 16 * cache_line)
    return block != 0


@compiled
def _add_to_grid(group: Record, box: Pointer, shape: Geometry, workspace: Record) -> None:
    out_of_line()
    first, across, down = _reached_cells(group, box, shape.kept_reach, shape)
    if down == 0:
        group.wide = _append(group.wide, box, shape.rotated, workspace)
    for line in range(down):
        cells = pointer(group.cells, np.int64) + (first + line * group.x.cells)
        for column in range(across):
            cells[column] = _append(cells[column], box, shape.rotated, workspace)


@compiled
def _spread(group: Record, low_field: int, shape: Geometry, workspace: Record) -> tuple[float, float, float]:
    """Return where most centres begin and end along one axis, and a large reach. Outliers do not move them."""
    mark = workspace.top
    centres, sizes = take(workspace, _SAMPLES, np.int64), take(workspace, _SAMPLES, np.int64)
    block, blocks, passed = chain_parts(group.all)[0], group.count // WIDTH, 0
    for sample in range(_SAMPLES):
        while passed < sample * blocks // _SAMPLES:
            block, passed = older_block(block), passed + 1
        box = pointer(block, np.float32) + sample * 3 % WIDTH
        low, high = box[low_field * WIDTH], box[(low_field + 2) * WIDTH]
        centres[sample] = make_key(low * np.float32(0.5) + high * np.float32(0.5), sample)
        sizes[sample] = make_key(high - low, sample)
    sort_keys(centres, int64(_SAMPLES), workspace)
    sort_keys(sizes, int64(_SAMPLES), workspace)
    workspace.top = mark
    start, stop = float64(key_score(centres[_SAMPLES - 2])), float64(key_score(centres[1]))
    margin = (stop - start) * 0.1
    return start - margin, stop + margin, (key_score(sizes[_SAMPLES // 4]) + shape.pixel) * 2.0 * shape.kept_reach


@inlined
def _set_axis(axis: Record, start: float, stop: float, side: float, most: int) -> None:
    cells = (stop - start) / side
    usable = cells >= 2 and abs(start) < 1e30 and 1e-20 < stop - start < 1e30  # also false for NaN
    axis.cells = int(min(cells, most)) if usable else 1
    axis.origin, axis.scale = (start, axis.cells / (stop - start)) if usable else (0.0, 1.0)
    axis.last = axis.cells - 1


@compiled
def _regrid(group: Record, shape: Geometry, workspace: Record) -> None:
    out_of_line()
    left, right, reach_x = _spread(group, int64(X1), shape, workspace)
    top, bottom, reach_y = _spread(group, int64(Y1), shape, workspace)
    most = min(group.count // _BOXES_PER_CELL, _LARGEST_GRID // 2)
    side = ((right - left) * (bottom - top) / most) ** 0.5
    _set_axis(group.x, left, right, max(side, reach_x), most)
    _set_axis(group.y, top, bottom, max(side, reach_y), 2 * most // group.x.cells)
    group.cells = address_of(take_zeros(workspace, group.x.cells * group.y.cells, np.int64))
    group.wide, group.regrid_at = 0, group.count * _GRID_GROWTH
    block, used = chain_parts(group.all)
    while block:
        for lane in range(used):
            _add_to_grid(group, pointer(block, np.float32) + lane, shape, workspace)
        block, used = older_block(block), WIDTH


@inlined
def keep(group: Record, box: Pointer, shape: Geometry, workspace: Record) -> None:
    group.all = _append(group.all, box, shape.rotated, workspace)
    group.count += 1
    group.has_odd_area |= not has_plain_area(box[AREA * WIDTH])
    if group.count == group.regrid_at:
        _regrid(group, shape, workspace)
    elif group.cells:
        _add_to_grid(group, box, shape, workspace)
