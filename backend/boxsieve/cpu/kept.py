"""The kept boxes of one group, arranged so that a candidate is compared with few of them.

A small group has only the list of `all` its boxes. A large one also has a grid, and an `overflow` list of the boxes
that the grid refused. A candidate searches the grid and the overflow, or `all` if the grid cannot serve it.
A list is a chain, and gains a tree once scanning it has cost about as much as building one.
"""

import math

import numpy as np

from boxsieve.cpu.chains import append, chain_parts, older_block
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.grid import GRID, add_to_grid, reset_grid
from boxsieve.cpu.intrinsics import WIDTH, Pointer, address_of, bits, out_of_line, pointer
from boxsieve.cpu.memory import Record, take
from boxsieve.cpu.metric import Geometry, has_plain_area
from boxsieve.cpu.overlap import AREA, box_bounds
from boxsieve.cpu.reach import is_flat, reach_of
from boxsieve.cpu.tree import add_to_tree, new_tree

# The chain comes first, so that a pointer to a list is also one to its chain.
BOX_LIST = np.dtype([("chain", "i8"), ("count", "i8"), ("tree", "i8"), ("scans", "i8")], align=True)
GROUP = np.dtype(
    [
        ("all", BOX_LIST),
        ("overflow", BOX_LIST),
        ("grid", GRID),
        ("regrid_at", "i8"),
        ("is_large", "?"),
        ("has_odd_area", "?"),
    ],
    align=True,
)
FIRST_GRID = 128
_GRID_GROWTH = 3
_FEWEST_FOR_TREE = 32  # boxes
_SCANS_BEFORE_TREE = 256


@inlined
def _clear(boxes: Record) -> None:
    boxes.chain = boxes.count = boxes.tree = boxes.scans = 0


@inlined
def new_group(bound: np.float32, workspace: Record) -> int:
    group = take(workspace, 1, GROUP)
    record = group[0]
    _clear(record.all)
    record.grid.buckets = record.is_large = record.has_odd_area = 0
    record.regrid_at = FIRST_GRID if bound >= 0 else -1  # below 0, even disjoint boxes suppress
    return address_of(group)


@inlined
def all_boxes(group: Pointer) -> Pointer:
    return pointer(group, BOX_LIST)


@compiled
def _build_tree(boxes: Record, shape: Geometry, workspace: Record) -> None:
    out_of_line()
    root, (block, used) = new_tree(shape, workspace), chain_parts(boxes.chain)
    while block:
        for lane in range(used):
            root = add_to_tree(root, pointer(block, np.float32) + lane, shape, workspace)
        block, used = older_block(block), WIDTH
    boxes.tree = root


@inlined
def list_to_search(
    group: Pointer, box: Pointer, in_grid: bool, shape: Geometry, workspace: Record
) -> tuple[Pointer, int]:
    """Return the list that a large group's candidate has yet to search, and its tree, or 0 to scan its chain."""
    boxes, bounds = all_boxes(group), box_bounds(box)
    if in_grid or (group[0].grid.buckets and bits(is_flat(bounds, shape))):
        boxes = boxes + 1  # the overflow
    elif bits(reach_of(bounds, shape).x1 == -math.inf):  # a tree could skip nothing
        return boxes, 0
    record = boxes[0]
    record.scans += record.count >= _FEWEST_FOR_TREE
    if record.scans == _SCANS_BEFORE_TREE:
        _build_tree(record, shape, workspace)
    return boxes, record.tree


@inlined
def _add_to_list(boxes: Record, box: Pointer, shape: Geometry, workspace: Record) -> None:
    boxes.chain = append(boxes.chain, box, shape.rotated, workspace)
    boxes.count += 1
    if boxes.tree:
        boxes.tree = add_to_tree(boxes.tree, box, shape, workspace)


@inlined
def _add_to_grid_or_overflow(group: Record, box: Pointer, shape: Geometry, workspace: Record) -> None:
    if not add_to_grid(group.grid, box, shape, workspace):
        _add_to_list(group.overflow, box, shape, workspace)


@compiled
def _regrid(group: Record, shape: Geometry, workspace: Record) -> None:
    """A grid that refuses many boxes saves nothing, and is dropped until the next try."""
    out_of_line()
    mark, count = workspace.top, group.all.count
    reset_grid(group.grid, group.all.chain, count, shape, workspace)
    _clear(group.overflow)
    group.is_large, group.regrid_at = True, count * _GRID_GROWTH
    block, used = chain_parts(group.all.chain)
    while block:
        for lane in range(used):
            _add_to_grid_or_overflow(group, pointer(block, np.float32) + lane, shape, workspace)
        if group.overflow.count > count // 4:
            group.grid.buckets, workspace.top = 0, mark
            return
        block, used = older_block(block), WIDTH


@inlined
def keep(group: Record, box: Pointer, shape: Geometry, workspace: Record) -> None:
    _add_to_list(group.all, box, shape, workspace)
    group.has_odd_area |= not has_plain_area(box[AREA * WIDTH])
    if group.all.count == group.regrid_at:
        _regrid(group, shape, workspace)
    elif group.grid.buckets:
        _add_to_grid_or_overflow(group, box, shape, workspace)
