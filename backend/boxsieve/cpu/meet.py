"""Testing a chunk's candidates against kept boxes. A set of candidates is the bits of an int64.

Whether a box is suppressed cannot be predicted, so these loops gather bits and do not branch on it.
"""

import math

import numpy as np
from numba import int64

from boxsieve.cpu.arithmetic import maximum
from boxsieve.cpu.chunk import slot
from boxsieve.cpu.compiler import compiled, inlined, out_of_line
from boxsieve.cpu.groups import Groups, group_of
from boxsieve.cpu.kept import Geometry, chain_parts, list_meetings, older_block, start_meeting
from boxsieve.cpu.lanes import WIDTH, Lanes, bits, bits_equal, is_nan, splat
from boxsieve.cpu.memory import Pointer, bit_count, lanes_at, lowest_bit, pointer
from boxsieve.cpu.overlap import (
    ROTATED_FIELDS,
    Bounds,
    block_bounds,
    block_frame,
    box_bounds,
    box_frame,
    intersection_ceiling,
    iou,
    rotated_intersection,
    upright_intersection,
)

_FEWEST_TO_SWEEP = 12


@inlined
def _suppressing(overlap: Lanes, bound: np.float32, shape: Geometry) -> int:
    return bits(overlap > bound) | (bits(is_nan(overlap)) & -int64(shape.nan_suppresses))


@inlined
def _upright_iou(eight: Bounds, box: Pointer, shape: Geometry) -> Lanes:
    one = box_bounds(box)
    return iou(upright_intersection(eight, one, splat(shape.pixel), splat(shape.min_gap)), eight, one)


@inlined
def _upright_hits(block: Pointer, box: Pointer, bound: np.float32, shape: Geometry) -> int:
    return _suppressing(_upright_iou(block_bounds(block), box, shape), bound, shape)


@compiled
def _rotated_hits(block: Pointer, box: Pointer, box_is_kept: bool, bound: np.float32, shape: Geometry) -> int:
    eight, one = block_bounds(block), box_bounds(box)
    ceiling = intersection_ceiling(eight, one)
    if not _suppressing(iou(ceiling, eight, one), bound, shape):
        return 0
    kept, other = (box_frame(box), block_frame(block)) if box_is_kept else (block_frame(block), box_frame(box))
    return _suppressing(iou(rotated_intersection(kept, other, ceiling), eight, one), bound, shape)


@inlined
def _meet(meetings: Pointer, count: int, bound: np.float32, shape: Geometry, rotated: bool) -> int:
    """Move one block along every chain in turn, and drop a chain at its end or its first hit."""
    suppressed = 0
    for first in range(0, count, 64):
        these, unfinished = meetings + first, 0
        for index in range(min(64, count - first)):
            unfinished |= int64(start_meeting(these[index])) << index
        while unfinished:
            this_turn, unfinished = unfinished, 0
            while this_turn:
                index = lowest_bit(this_turn)
                this_turn &= this_turn - 1
                meeting = these[index]
                block, box = lanes_at(meeting.block), pointer(meeting.box, np.float32)
                older = meeting.block = older_block(meeting.block)
                if rotated:
                    hit = _rotated_hits(block, box, np.bool_(False), bound, shape) != 0
                else:
                    hit = _upright_hits(block, box, bound, shape) != 0
                suppressed |= int64(hit) << meeting.candidate
                unfinished |= int64((older != 0) & (not hit)) << index
    return suppressed


@compiled
def _sweep(candidates: int, boxes: Pointer, chain: int, bound: np.float32, shape: Geometry) -> int:
    """Put eight candidates in the lanes and pass every kept box by them: more tests, but no bookkeeping."""
    out_of_line()
    suppressed = 0
    while candidates:
        first = lowest_bit(candidates) & -WIDTH
        candidates &= ~(0xFF << first)
        eight = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS))
        highest, total = splat(-math.inf), splat(0.0)  # the first skips a NaN, the second keeps it
        block, used = chain_parts(chain)
        while block:
            for lane in range(used):
                overlap = _upright_iou(eight, pointer(block, np.float32) + lane, shape)
                highest, total = maximum(overlap, highest), total + overlap
            block, used = older_block(block), WIDTH
        suppressed |= (bits(highest > bound) | (bits(is_nan(total)) & -int64(shape.nan_suppresses))) << first
    return suppressed


@compiled
def not_suppressed(
    candidates: int, boxes: Pointer, groups: Groups, meetings: Pointer, bound: np.float32, shape: Geometry
) -> int:
    """Return the bits of `candidates` that no box kept so far suppresses."""
    out_of_line()
    count, unlisted = 0, candidates
    while unlisted and not shape.rotated:
        index = lowest_bit(unlisted)
        group, members = group_of(groups, index)[0], unlisted & bits_equal(groups.places, groups.places[index])
        if group.cells or bit_count(members) < _FEWEST_TO_SWEEP:
            break
        candidates &= ~(_sweep(members, boxes, group.all, bound, shape) & members)
        unlisted &= ~members
    while unlisted:
        index = lowest_bit(unlisted)
        unlisted &= unlisted - 1
        count = list_meetings(
            group_of(groups, index), slot(boxes, ROTATED_FIELDS, index), index, shape, meetings, count
        )
    if shape.rotated:
        return candidates & ~_meet(meetings, count, bound, shape, True)
    return candidates & ~_meet(meetings, count, bound, shape, False)


@inlined
def suppressed_by(box: Pointer, candidates: int, boxes: Pointer, bound: np.float32, shape: Geometry) -> int:
    """Return the bits of `candidates` that one kept box suppresses."""
    suppressed, untested = 0, candidates
    while untested:
        first = lowest_bit(untested) & -WIDTH
        untested &= ~(0xFF << first)
        block = lanes_at(boxes + first * ROTATED_FIELDS)
        if shape.rotated:
            suppressed |= _rotated_hits(block, box, np.bool_(True), bound, shape) << first
        else:
            suppressed |= _upright_hits(block, box, bound, shape) << first
    return suppressed & candidates
