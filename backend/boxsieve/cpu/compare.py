"""Testing a chunk's candidates against kept boxes. A set of candidates is the bits of an int64.

Whether a box is suppressed cannot be predicted, so these loops gather bits and do not branch on it.
"""

import math

import numpy as np
from numba import int64

from boxsieve.core.metric import Metric
from boxsieve.cpu.arithmetic import maximum
from boxsieve.cpu.chunk import slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.groups import Groups, group_of
from boxsieve.cpu.intrinsics import WIDTH, Pointer, bit_count, bits_equal, lowest_bit, out_of_line, pointer, splat
from boxsieve.cpu.kept import chain_parts, older_block, open_cursors, open_cursors_at_centres, start_cursor
from boxsieve.cpu.memory import lanes_at
from boxsieve.cpu.metric import (
    Geometry,
    excess,
    excess_factor,
    judge_excess,
    other_overlap,
    overlap_with_kept,
    suppressing,
    upright_iou,
)
from boxsieve.cpu.overlap import ROTATED_FIELDS, block_bounds, box_bounds

_FEWEST_FOR_LANES = 12  # candidates of one group in a chunk


@inlined
def _scan_chains(cursors: Pointer, count: int, bound: np.float32, shape: Geometry, is_upright_iou: bool) -> int:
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
def _sweep(candidates: int, boxes: Pointer, chain: int, bound: np.float32, shape: Geometry) -> tuple[int, int]:
    """Put eight candidates in the lanes and pass every kept box by them: more tests, but no bookkeeping.

    For upright IoU only. Return the bits that are surely suppressed and those that surely are not.
    """
    out_of_line()
    factor = excess_factor(bound)
    suppressed = clear = 0
    while candidates:
        first = lowest_bit(candidates) & -WIDTH
        candidates &= ~(0xFF << first)
        eight, highest = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS)), splat(-math.inf)
        block, used = chain_parts(chain)
        while block:
            for lane in range(used):
                one = box_bounds(pointer(block, np.float32) + lane)
                highest = maximum(excess(eight, one, factor, shape), highest)
            block, used = older_block(block), WIDTH
        above, below = judge_excess(highest, eight.area, factor)
        suppressed, clear = suppressed | above << first, clear | below << first
    return suppressed, clear


@compiled
def not_suppressed(
    candidates: int, boxes: Pointer, groups: Groups, cursors: Pointer, bound: np.float32, shape: Geometry
) -> int:
    """Return the bits of `candidates` that no box kept so far suppresses."""
    out_of_line()
    is_upright_iou = shape.metric == Metric.IOU
    count, unlisted, ungrouped = int64(0), candidates, candidates if bound >= 0.01 and is_upright_iou else 0
    while ungrouped:
        index = lowest_bit(ungrouped)
        group, members = group_of(groups, index), ungrouped & bits_equal(groups.places, groups.places[index])
        if bit_count(members) < _FEWEST_FOR_LANES:
            break
        if group[0].cells and shape.candidate_reach == 0:
            listed, count = open_cursors_at_centres(group, boxes, members, groups.cells, shape, cursors, count)
            unlisted &= ~listed
        elif not (group[0].cells or group[0].has_odd_area):
            suppressed, clear = _sweep(members, boxes, group[0].all, bound, shape)
            candidates &= ~(suppressed & members)
            unlisted &= ~((suppressed | clear) & members)
        ungrouped &= ~members
    while unlisted:
        index = lowest_bit(unlisted)
        unlisted &= unlisted - 1
        count = open_cursors(group_of(groups, index), slot(boxes, ROTATED_FIELDS, index), index, shape, cursors, count)
    if is_upright_iou:
        return candidates & ~_scan_chains(cursors, count, bound, shape, True)
    return candidates & ~_scan_chains(cursors, count, bound, shape, False)


@inlined
def suppressed_by(box: Pointer, candidates: int, boxes: Pointer, bound: np.float32, shape: Geometry) -> int:
    """Return the bits of `candidates` that one kept box suppresses."""
    suppressed, untested = 0, candidates
    while untested:
        first = lowest_bit(untested) & -WIDTH
        untested &= ~(0xFF << first)
        block = lanes_at(boxes + first * ROTATED_FIELDS)
        suppressed |= suppressing(overlap_with_kept(block, box, bound, shape), bound, shape) << first
    return suppressed & candidates
