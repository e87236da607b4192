"""Each `Metric`: its formula, and which pairs it lets the engine skip.

`cuda/kernels/metric.cuh` repeats the formulas step for step. No shortcut changes a result, so those may differ.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float64

from boxsieve.core.job import Shape
from boxsieve.core.metric import Metric
from boxsieve.cpu.arithmetic import exp, maximum, minimum
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Lanes,
    Mask,
    Pointer,
    absolute,
    bits,
    is_nan,
    negative,
    out_of_line,
    splat,
    sqrt,
    where,
)
from boxsieve.cpu.memory import Record
from boxsieve.cpu.overlap import (
    X1,
    X2,
    Y1,
    Y2,
    Bounds,
    Frame,
    block_bounds,
    block_frame,
    box_bounds,
    box_frame,
    intersection_ceiling,
    rotated_intersection,
    upright_intersection,
)

ALL_LANES = (1 << WIDTH) - 1
_EPSILON = 1e-7  # part of ProbIoU as Ultralytics defines it


class Gaussian(NamedTuple):
    """The covariance of a box's points."""

    xx: Lanes
    yy: Lanes
    xy: Lanes
    determinant: Lanes


class Geometry(NamedTuple):
    """A box can suppress another only if their reaches, those shares of their bounds about the centre, intersect."""

    metric: np.uint8
    rotated: bool
    nan_suppresses: bool
    pixel: np.float32
    min_gap: np.float32
    kept_reach: np.float32
    candidate_reach: np.float32
    equal_reach: np.float32  # in place of those two, if both boxes take the same


@inlined
def geometry(job: Record) -> Geometry:
    """A common share t puts the centres within (1 - t) / (1 + t) of the mean size, and the sizes within a factor 1 / t.

    So where t is not small, the kept box can take all of the reach and a candidate needs only one cell.
    """
    rule, rotated = job.suppress, job.decode.box_shape != Shape.UPRIGHT
    t = 0.0 if rotated else float64(rule.skip_bound)
    equal = np.float32((1 - t) / (1 + t) / 2 + 0.01)  # the margins cover rounding
    kept, candidate = (np.float32((1 - t) / t / 2 + 0.01), np.float32(0)) if t >= 0.25 else (equal, equal)
    pixel = np.float32(0) if rotated else job.decode.pixel
    return Geometry(rule.metric, rotated, rule.nan_suppresses, pixel, rule.min_gap, kept, candidate, equal)


@inlined
def is_regular(w: Lanes, h: Lanes, area: Lanes, shape: Geometry) -> Mask:
    """Far enough from zero and overflow for `geometry`'s argument to hold in float32. Takes one box or eight."""
    least, most = np.float32(1e-10) + shape.pixel * np.float32(0.01), np.float32(1e15)
    return (w >= least) & (h >= least) & (w <= most) & (h <= most) & (area > 0)


@inlined
def _gaussian(box: Frame) -> Gaussian:
    along, across = box.half_w * box.half_w / 3.0, box.half_h * box.half_h / 3.0
    cos_squared, sin_squared = box.cos * box.cos, box.sin * box.sin
    xx, yy = along * cos_squared + across * sin_squared, along * sin_squared + across * cos_squared
    xy = (across - along) * box.cos * box.sin
    return Gaussian(xx, yy, xy, maximum(0.0, xx * yy - xy * xy))


@inlined
def _prob_iou(first: Frame, second: Frame) -> Lanes:
    """The Bhattacharyya coefficient exp(-distance - log(ratio) / 2) is written so that it needs no logarithm."""
    a, b = _gaussian(first), _gaussian(second)
    xx, yy, xy, dx, dy = a.xx + b.xx, a.yy + b.yy, a.xy + b.xy, first.x - second.x, first.y - second.y
    determinant = xx * yy - xy * xy
    distance = ((xx * (dy * dy) + yy * (dx * dx)) * 0.25 - xy * dx * dy * 0.5) / (determinant + _EPSILON)
    ratio = determinant / (sqrt(a.determinant * b.determinant) * 4.0 + _EPSILON) + _EPSILON
    coefficient = minimum(1 - _EPSILON, exp(negative(distance)) / sqrt(ratio))
    return 1.0 - sqrt((1.0 - coefficient) + _EPSILON)


@compiled
def write_rotated_bounds(rule: Record, block: Pointer) -> None:
    """Slightly generous, so that rounding never makes these bounds cut into the box or its Gaussian's reach.

    A Gaussian has no bounds if it is so small that `_EPSILON` counts, or so thin or large that rounding does.
    """
    box = block_frame(block)
    if rule.metric == Metric.PROB_IOU:
        xx, yy, _, determinant = _gaussian(box)
        bounded = (determinant > 1e-4) & (determinant < 1e18) & ((xx + yy) * (xx + yy) < determinant * 1e4)
        reach_x = where(bounded, sqrt(xx) * rule.skip_bound, math.inf)
        reach_y = where(bounded, sqrt(yy) * rule.skip_bound, math.inf)
    else:
        reach_x = (box.half_w * absolute(box.cos) + box.half_h * absolute(box.sin)) * 1.001
        reach_y = (box.half_w * absolute(box.sin) + box.half_h * absolute(box.cos)) * 1.001
    reach_x, reach_y = reach_x + absolute(box.x) * 2.0**-22, reach_y + absolute(box.y) * 2.0**-22
    block[X1], block[Y1], block[X2], block[Y2] = box.x - reach_x, box.y - reach_y, box.x + reach_x, box.y + reach_y


@inlined
def _over_union(intersection: Lanes, a: Bounds, b: Bounds) -> Lanes:
    return intersection / ((a.area + b.area) - intersection)


@inlined
def upright_iou(block: Pointer, box: Pointer, shape: Geometry) -> Lanes:
    eight, one = block_bounds(block), box_bounds(box)
    return _over_union(upright_intersection(eight, one, splat(shape.pixel), splat(shape.min_gap)), eight, one)


@compiled
def _ios_or_prob_iou(block: Pointer, box: Pointer, ignored: np.float32, shape: Geometry) -> Lanes:
    out_of_line()  # so that it takes no registers from the loops of IoU
    eight, one = block_bounds(block), box_bounds(box)
    if shape.metric == Metric.IOS:
        intersection = upright_intersection(eight, one, splat(shape.pixel), splat(shape.min_gap))
        return intersection / minimum(eight.area, one.area)
    intersecting = (eight.x1 <= one.x2) & (one.x1 <= eight.x2) & (eight.y1 <= one.y2) & (one.y1 <= eight.y2)
    return _prob_iou(block_frame(block), box_frame(box)) if bits(intersecting) or ignored < 0 else splat(0.0)


@compiled
def other_overlap(block: Pointer, box: Pointer, box_is_kept: bool, ignored: np.float32, shape: Geometry) -> Lanes:
    """Every metric but upright IoU. A pair that cannot exceed `ignored` may get any value up to that."""
    if shape.metric != Metric.ROTATED_IOU:
        return _ios_or_prob_iou(block, box, ignored, shape)
    eight, one = block_bounds(block), box_bounds(box)
    ceiling = intersection_ceiling(eight, one)
    most = _over_union(ceiling, eight, one)
    if not bits(ceiling > 0.0) & ~bits(most <= ignored):
        return most
    kept, other = (box_frame(box), block_frame(block)) if box_is_kept else (block_frame(block), box_frame(box))
    return _over_union(rotated_intersection(kept, other, ceiling), eight, one)


@inlined
def overlap_with_kept(block: Pointer, kept: Pointer, ignored: np.float32, shape: Geometry) -> Lanes:
    if shape.metric == Metric.IOU:
        return upright_iou(block, kept, shape)
    return other_overlap(block, kept, np.bool_(True), ignored, shape)


@inlined
def suppressing(overlap: Lanes, bound: np.float32, shape: Geometry) -> int:
    return bits((overlap > bound) | is_nan(overlap)) if shape.nan_suppresses else bits(overlap > bound)


@inlined
def block_suppresses(kept: Pointer, box: Pointer, bound: np.float32, shape: Geometry) -> bool:
    if shape.metric == Metric.IOU:
        return suppressing(upright_iou(kept, box, shape), bound, shape) != 0
    return suppressing(other_overlap(kept, box, np.bool_(False), bound, shape), bound, shape) != 0


@inlined
def has_plain_area(area: Lanes) -> Mask:
    """Positive, and far from both ends of float32. Takes one area or eight."""
    return (area > 1e-20) & (area < 1e30)


@inlined
def excess_share(bound: np.float32) -> Lanes:
    """For plain areas, upright IoU > t is `intersection > (area + kept area) * t / (1 + t)`."""
    return splat(bound / (1 + bound))


@inlined
def excess(eight: Bounds, kept: Bounds, shape: Geometry, has_pixel: bool) -> Lanes:
    """The intersection less `kept.area`, which is already multiplied by `excess_share`."""
    if has_pixel:
        return upright_intersection(eight, kept, splat(shape.pixel), splat(shape.min_gap)) - kept.area
    w = maximum(minimum(eight.x2, kept.x2) - maximum(eight.x1, kept.x1), 0.0)
    return w * (minimum(eight.y2, kept.y2) - maximum(eight.y1, kept.y1)) - kept.area  # below 0 is as good as 0


@inlined
def judge_excess(highest: Lanes, area: Lanes, share: Lanes) -> tuple[int, int]:
    """`excess` rounds differently from IoU. Return the bits that are surely suppressed, and that surely are not."""
    plain, needed, margin = has_plain_area(area), area * share, area * 1e-5
    return bits(plain & (highest > needed + margin)), bits(plain & (highest < needed - margin))
