"""Ranges of place and size that tell, for a whole set of kept boxes at once, that none suppresses a candidate."""

import math
from typing import NamedTuple

import numpy as np

from boxsieve.core.metric import Metric
from boxsieve.cpu.arithmetic import maximum, minimum
from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.intrinsics import WIDTH, Lanes, Mask, Pointer, bits, negative, splat, where
from boxsieve.cpu.metric import Geometry, is_regular
from boxsieve.cpu.overlap import Bounds

LOW_FIELDS, REACH_FIELDS = 4, 8


class Reach(NamedTuple):
    """The lower ends of four ranges, then the upper ends. Rotated boxes have their area as `w`, and 1 as `h`."""

    x1: Lanes
    y1: Lanes
    least_w: Lanes
    least_h: Lanes
    x2: Lanes
    y2: Lanes
    most_w: Lanes
    most_h: Lanes


@inlined
def is_flat(box: Bounds, shape: Geometry) -> Mask:
    """Without an inside, so that no regular box suppresses it or is suppressed by it. Its overlaps are 0 or NaN.

    Where NaN suppresses, a negative area can cancel a regular one in the union, and IOS divides 0 by 0.
    """
    if shape.metric == Metric.PROB_IOU or (shape.nan_suppresses and shape.metric == Metric.IOS):
        return splat(0.0) > 0.0
    if shape.nan_suppresses:
        return box.area == 0.0
    return (box.area <= 0.0) | ((box.x2 - box.x1) + shape.pixel < 0.0)


@inlined
def reach_of(box: Bounds, shape: Geometry) -> Reach:
    """An irregular box reaches everywhere. Flat ones reach nowhere, or each other, at infinity, if NaN suppresses."""
    w, h = (box.x2 - box.x1) + shape.pixel, (box.y2 - box.y1) + shape.pixel
    regular, low = is_regular(w, h, box.area, shape), where(is_flat(box, shape), math.inf, -math.inf)
    high = splat(math.inf) if shape.nan_suppresses else negative(low)
    near, far = np.float32(0.5) - shape.equal_reach, np.float32(0.5) + shape.equal_reach
    x1, x2 = where(regular, box.x1 + w * near, low), where(regular, box.x1 + w * far, high)
    y1, y2 = where(regular, box.y1 + h * near, low), where(regular, box.y1 + h * far, high)
    if shape.rotated:
        w, h = box.area, splat(1.0)
    least_w, least_h = where(regular, w, 0.0), where(regular, h, 0.0)
    return Reach(x1, y1, least_w, least_h, x2, y2, where(regular, w, math.inf), where(regular, h, math.inf))


@inlined
def least_common_area(bound: np.float32, shape: Geometry) -> Lanes:
    """What two boxes need in common, once on one centre, as a share of the larger area. For IOS, of the smaller.

    Gaussians need a Bhattacharyya coefficient of t (2 - t), and it is at most twice the root of their areas' ratio.
    """
    t = float(bound) if bound < 1 else 1.0
    coefficient = max(t * (2 - t) - 1e-5, 0.0)
    return splat(coefficient * coefficient / 4 * 0.9 if shape.metric == Metric.PROB_IOU else t * 0.999)  # for rounding


@inlined
def may_suppress(block: Pointer, candidate: Pointer, share: Lanes, of_smaller: bool) -> int:
    """Return a bit for each of a block's eight reaches that may hold a box which suppresses the candidate."""
    kept = Reach(block[0], block[1], block[2], block[3], block[4], block[5], block[6], block[7])
    x1, y1, least_area = candidate[0], candidate[WIDTH], candidate[2 * WIDTH] * candidate[3 * WIDTH]
    x2, y2, w, h = candidate[4 * WIDTH], candidate[5 * WIDTH], splat(candidate[6 * WIDTH]), splat(candidate[7 * WIDTH])
    common, kept_area = minimum(kept.most_w, w) * minimum(kept.most_h, h), kept.least_w * kept.least_h
    low, high = (np.float32(0), least_area) if of_smaller else (least_area, np.float32(math.inf))
    enough = common >= minimum(maximum(kept_area, low), high) * share
    return bits((kept.x1 <= x2) & (kept.x2 >= x1) & (kept.y1 <= y2) & (kept.y2 >= y1) & enough)
