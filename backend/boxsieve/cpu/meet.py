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
from boxsieve.cpu.kept import (
    Geometry,
    chain_parts,
    has_plain_area,
    list_meetings,
    list_meetings_at_centres,
    older_block,
    start_meeting,
)
from boxsieve.cpu.lanes import WIDTH, Lanes, bits, bits_equal, is_nan, splat
from boxsieve.cpu.memory import Pointer, bit_count, lanes_at, lowest_bit, pointer
from boxsieve.cpu.overlap import (
    ROTATED_FIELDS,
    block_bounds,
    block_frame,
    box_bounds,
    box_frame,
    intersection_ceiling,
    iou,
    rotated_intersection,
    upright_intersection,
)

_FEWEST_FOR_LANES = 12  # candidates of one group in a chunk


@inlined
def _suppressing(overlap: Lanes, bound: np.float32, shape: Geometry) -> int:
    return bits(overlap > bound) | (bits(is_nan(overlap)) & -int64(shape.nan_suppresses))


@inlined
def _upright_hits(block: Pointer, box: Pointer, bound: np.float32, shape: Geometry) -> int:
    eight, one = block_bounds(block), box_bounds(box)
    intersection = upright_intersection(eight, one, splat(shape.pixel), splat(shape.min_gap))
    return _suppressing(iou(intersection, eight, one), bound, shape)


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
def _sweep(candidates: int, boxes: Pointer, chain: int, bound: np.float32, shape: Geometry) -> tuple[int, int]:
    """Put eight candidates in the lanes and pass every kept box by them: more tests, but no bookkeeping.

    IoU > t is `intersection * (1 + t) / t - kept area > area`, which needs no division but rounds differently.
    So this returns the bits that are surely suppressed and those that surely are not, and leaves the close calls.
    """
    out_of_line()
    factor, pixel, min_gap = splat((1 + bound) / bound), splat(shape.pixel), splat(shape.min_gap)
    suppressed = clear = 0
    while candidates:
        first = lowest_bit(candidates) & -WIDTH
        candidates &= ~(0xFF << first)
        eight, highest = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS)), splat(-math.inf)
        block, used = chain_parts(chain)
        while block:
            for lane in range(used):
                one = box_bounds(pointer(block, np.float32) + lane)
                highest = maximum(upright_intersection(eight, one, pixel, min_gap) * factor - one.area, highest)
            block, used = older_block(block), WIDTH
        plain, margin = has_plain_area(eight.area), eight.area * factor * 1e-5
        suppressed |= bits(plain & (highest > eight.area + margin)) << first
        clear |= bits(plain & (highest < eight.area - margin)) << first
    return suppressed, clear


@compiled
def not_suppressed(
    candidates: int, boxes: Pointer, groups: Groups, meetings: Pointer, bound: np.float32, shape: Geometry
) -> int:
    """Return the bits of `candidates` that no box kept so far suppresses."""
    out_of_line()
    count, unlisted, ungrouped = int64(0), candidates, candidates if bound >= 0.01 and not shape.rotated else 0
    while ungrouped:
        index = lowest_bit(ungrouped)
        group, members = group_of(groups, index), ungrouped & bits_equal(groups.places, groups.places[index])
        if bit_count(members) < _FEWEST_FOR_LANES:
            break
        if group[0].cells and shape.candidate_reach == 0:
            listed, count = list_meetings_at_centres(group, boxes, members, groups.cells, shape, meetings, count)
            unlisted &= ~listed
        elif not (group[0].cells or group[0].has_odd_area):
            suppressed, clear = _sweep(members, boxes, group[0].all, bound, shape)
            candidates &= ~(suppressed & members)
            unlisted &= ~((suppressed | clear) & members)
        ungrouped &= ~members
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
