"""Upright IoU against a small group: eight candidates lie in the lanes, and every kept box passes by them.

That takes more tests than scanning a chain for each candidate, but no bookkeeping and no division.
"""

import math

import numpy as np

from boxsieve.cpu.arithmetic import maximum
from boxsieve.cpu.chains import chain_parts, older_block
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Lanes,
    Pointer,
    lowest_bit,
    out_of_line,
    splat,
)
from boxsieve.cpu.kept import FIRST_GRID
from boxsieve.cpu.memory import Record, lanes_at
from boxsieve.cpu.metric import (
    Geometry,
    excess,
    excess_share,
    judge_excess,
)
from boxsieve.cpu.overlap import AREA, ROTATED_FIELDS, UPRIGHT_FIELDS, X1, X2, Y1, Y2, Bounds, block_bounds


@inlined
def _swept_box(kept: Pointer, index: int) -> Bounds:
    box = kept + index
    return Bounds(
        splat(box[X1 * FIRST_GRID]),
        splat(box[Y1 * FIRST_GRID]),
        splat(box[X2 * FIRST_GRID]),
        splat(box[Y2 * FIRST_GRID]),
        splat(box[AREA * FIRST_GRID]),
    )


@inlined
def _highest_excess(eight: Bounds, kept: Pointer, count: int, shape: Geometry, has_pixel: bool) -> Lanes:
    highest = splat(-math.inf)
    for index in range(count):
        highest = maximum(excess(eight, _swept_box(kept, index), shape, has_pixel), highest)
    return highest


@compiled
def sweep(
    candidates: int, boxes: Pointer, group: Record, kept: Pointer, bound: np.float32, shape: Geometry
) -> tuple[int, int]:
    """Return the bits that are surely suppressed and those that surely are not. `kept` is scratch memory."""
    out_of_line()
    share, count, block = excess_share(bound), group.all.count, chain_parts(group.all.chain)[0]
    for first in range(count - 1 & -WIDTH, -1, -WIDTH):  # into one row for each field, so that one loop reads them
        for field in range(UPRIGHT_FIELDS):
            values = lanes_at(block)[field]
            lanes_at(kept + (field * FIRST_GRID + first))[0] = values * share if field == AREA else values
        block = older_block(block)
    suppressed = clear = 0
    while candidates:
        first = lowest_bit(candidates) & -WIDTH
        candidates &= ~(0xFF << first)
        eight = block_bounds(lanes_at(boxes + first * ROTATED_FIELDS))
        if shape.pixel:
            highest = _highest_excess(eight, kept, count, shape, True)
        else:
            highest = _highest_excess(eight, kept, count, shape, False)
        above, below = judge_excess(highest, eight.area, share)
        suppressed, clear = suppressed | above << first, clear | below << first
    return suppressed, clear
