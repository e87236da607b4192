"""Testing a chunk's candidates against kept boxes. A set of candidates is the bits of an int64.

Whether a box is suppressed cannot be predicted, so these loops gather bits and do not branch on it.
"""

import numpy as np
from numba import int64

from boxsieve.core.metric import Metric
from boxsieve.cpu.chains import older_block, open_cursor, start_cursor
from boxsieve.cpu.chunk import slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.grid import open_cells, open_centre_cells
from boxsieve.cpu.groups import Groups, group_of
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Pointer,
    address_of,
    bit_count,
    bits_equal,
    lowest_bit,
    out_of_line,
    pointer,
)
from boxsieve.cpu.kept import all_boxes, list_to_search
from boxsieve.cpu.memory import Record, lanes_at
from boxsieve.cpu.metric import (
    Geometry,
    other_overlap,
    suppressing,
    upright_iou,
)
from boxsieve.cpu.overlap import ROTATED_FIELDS
from boxsieve.cpu.sweep import sweep
from boxsieve.cpu.tree import search_trees

_FEWEST_FOR_LANES = 12  # candidates of one group in a chunk
# A tree that skips nothing is slower than a chain, so a long search gives way to a scan.
_FEWEST_TREE_STEPS = 64
_BOXES_PER_TREE_STEP = 64


@inlined
def _scan_in_turn(cursors: Pointer, count: int, bound: np.float32, shape: Geometry, is_upright_iou: bool) -> int:
    """Move one block along every chain in turn, and drop a chain at its end or its first hit."""
    suppressed = 0
    for first in range(0, count, 64):
        these, unfinished = cursors + first, 0
        for index in range(min(64, count - first)):
            unfinished |= int64(start_cursor(these[index])) << index
        while unfinished:
            this_turn, unfinished = unfinished, 0
            while this_turn:
                index = lowest_bit(this_turn)
                this_turn &= this_turn - 1
                cursor = these[index]
                block, box = lanes_at(cursor.block), pointer(cursor.box, np.float32)
                older = cursor.block = older_block(cursor.block)
                if is_upright_iou:
                    hit = suppressing(upright_iou(block, box, shape), bound, shape) != 0
                else:
                    hit = suppressing(other_overlap(block, box, np.bool_(False), bound, shape), bound, shape) != 0
                suppressed |= int64(hit) << cursor.candidate
                unfinished |= int64((older != 0) & (not hit)) << index
    return suppressed


@compiled
def _scan_chains(cursors: Pointer, count: int, bound: np.float32, shape: Geometry) -> int:
    """Return the bits of the candidates that are suppressed. Upright IoU has a loop of its own, which makes no call."""
    out_of_line()
    if shape.metric == Metric.IOU:
        return _scan_in_turn(cursors, count, bound, shape, True)
    return _scan_in_turn(cursors, count, bound, shape, False)


@compiled
def _search_lists(
    candidates: int,
    in_grid: int,
    boxes: Pointer,
    groups: Groups,
    cursors: Pointer,
    bound: np.float32,
    shape: Geometry,
    workspace: Record,
) -> int:
    """Return the bits of `candidates` that are suppressed by a box which they did not look for in a grid."""
    out_of_line()
    lists, count, in_trees, most_kept = groups.lists, int64(0), int64(0), int64(0)
    while candidates:
        index = lowest_bit(candidates)
        candidates &= candidates - 1
        box = slot(boxes, ROTATED_FIELDS, index)
        kept, root = list_to_search(group_of(groups, index), box, in_grid >> index & 1 != 0, shape, workspace)
        lists[index], groups.roots[index] = address_of(kept), root
        if root:
            in_trees, most_kept = in_trees | 1 << index, max(most_kept, kept[0].count)
        else:
            count = open_cursor(cursors, count, kept, box, index)
    steps, suppressed, undecided = _FEWEST_TREE_STEPS + most_kept // _BOXES_PER_TREE_STEP, int64(0), int64(0)
    if in_trees:
        suppressed, undecided = search_trees(in_trees, groups.roots, steps, boxes, bound, shape, workspace)
    while undecided:
        index = lowest_bit(undecided)
        undecided &= undecided - 1
        count = open_cursor(cursors, count, pointer(lists[index], np.int64), slot(boxes, ROTATED_FIELDS, index), index)
    return suppressed | _scan_chains(cursors, count, bound, shape)


@compiled
def not_suppressed(
    candidates: int,
    boxes: Pointer,
    groups: Groups,
    cursors: Pointer,
    bound: np.float32,
    shape: Geometry,
    workspace: Record,
) -> int:
    """Return the bits of `candidates` that no box kept so far suppresses."""
    out_of_line()
    count, in_grid, in_lists = int64(0), int64(0), int64(0)
    unopened, ungrouped = candidates, candidates if bound >= 0.01 and shape.metric == Metric.IOU else 0
    while ungrouped:
        index = lowest_bit(ungrouped)
        group, members = group_of(groups, index)[0], ungrouped & bits_equal(groups.places, groups.places[index])
        if bit_count(members) < _FEWEST_FOR_LANES:
            break
        if group.grid.buckets and shape.candidate_reach == 0:
            served, count = open_centre_cells(group.grid, boxes, members, groups.cells, shape, cursors, count)
            in_grid, unopened = in_grid | served, unopened & ~served
            in_lists |= served if group.overflow.count else 0
        elif not (group.is_large or group.has_odd_area):
            suppressed, clear = sweep(members, boxes, group, groups.swept, bound, shape)
            candidates &= ~(suppressed & members)
            unopened &= ~((suppressed | clear) & members)
        ungrouped &= ~members
    while unopened:
        index = lowest_bit(unopened)
        unopened &= unopened - 1
        whole, box, before = group_of(groups, index), slot(boxes, ROTATED_FIELDS, index), count
        if not whole[0].is_large:
            count = open_cursor(cursors, count, all_boxes(whole), box, index)
            continue
        if whole[0].grid.buckets:
            count = open_cells(whole[0].grid, box, index, shape, cursors, count)
        in_grid |= int64(count > before) << index
        in_lists |= int64((count == before) | (whole[0].overflow.count != 0)) << index
    candidates &= ~_scan_chains(cursors, count, bound, shape)
    if candidates & in_lists:
        candidates &= ~_search_lists(candidates & in_lists, in_grid, boxes, groups, cursors, bound, shape, workspace)
    return candidates


@inlined
def _settle_in_order(
    candidates: int,
    standing: int,
    if_fast: int,
    boxes: Pointer,
    places: Pointer,
    bound: np.float32,
    shape: Geometry,
    is_upright_iou: bool,
) -> int:
    place, members, left = -1, 0, candidates & (standing | if_fast)
    while left:
        index = lowest_bit(left)
        left &= left - 1
        if places[index] != place:
            place, members = int64(places[index]), bits_equal(places, places[index])
        box, suppressed, untested = slot(boxes, ROTATED_FIELDS, index), 0, standing & left & members
        rivals = untested
        while untested:
            first = lowest_bit(untested) & -WIDTH
            untested &= ~(0xFF << first)
            block = lanes_at(boxes + first * ROTATED_FIELDS)
            if is_upright_iou:
                overlap = upright_iou(block, box, shape)
            else:
                overlap = other_overlap(block, box, np.bool_(True), bound, shape)
            suppressed |= suppressing(overlap, bound, shape) << first
        standing &= ~(suppressed & rivals)
        left &= standing | if_fast
    return standing


@compiled
def not_suppressed_within(
    candidates: int, standing: int, if_fast: int, boxes: Pointer, groups: Groups, bound: np.float32, shape: Geometry
) -> int:
    """Return `standing` less the `candidates` that an earlier one suppresses. That one must stand, unless `if_fast`."""
    out_of_line()
    if shape.metric == Metric.IOU:
        return _settle_in_order(candidates, standing, if_fast, boxes, groups.places, bound, shape, True)
    return _settle_in_order(candidates, standing, if_fast, boxes, groups.places, bound, shape, False)
