"""Intersections of eight pairs at a time. `cuda/kernels/overlap.cuh` repeats it step for step.

A block holds eight boxes, one `Lanes` per field. A single box is a pointer to its float in the first field.
"""

from typing import NamedTuple

from boxsieve.cpu.arithmetic import clamp, maximum, minimum
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import WIDTH, Lanes, Pointer, absolute, negative, splat, where

X1, Y1, X2, Y2, AREA, CENTRE_X, CENTRE_Y, HALF_W, HALF_H, SIN, COS = range(11)
UPRIGHT_FIELDS, ROTATED_FIELDS = 5, 11


class Bounds(NamedTuple):
    """An upright box, or the upright box around all that a rotated one can reach, with the rotated one's area."""

    x1: Lanes
    y1: Lanes
    x2: Lanes
    y2: Lanes
    area: Lanes


class Frame(NamedTuple):
    """A rotated box. Its own x axis is (cos, -sin), and its y axis (sin, cos)."""

    x: Lanes
    y: Lanes
    half_w: Lanes
    half_h: Lanes
    sin: Lanes
    cos: Lanes


@inlined
def block_bounds(block: Pointer) -> Bounds:
    return Bounds(block[X1], block[Y1], block[X2], block[Y2], block[AREA])


@inlined
def block_frame(block: Pointer) -> Frame:
    return Frame(block[CENTRE_X], block[CENTRE_Y], block[HALF_W], block[HALF_H], block[SIN], block[COS])


@inlined
def _field(box: Pointer, field: int) -> Lanes:
    return splat(box[field * WIDTH])


@inlined
def box_bounds(box: Pointer) -> Bounds:
    return Bounds(_field(box, X1), _field(box, Y1), _field(box, X2), _field(box, Y2), _field(box, AREA))


@inlined
def box_frame(box: Pointer) -> Frame:
    x, y = _field(box, CENTRE_X), _field(box, CENTRE_Y)
    return Frame(x, y, _field(box, HALF_W), _field(box, HALF_H), _field(box, SIN), _field(box, COS))


@inlined
def upright_intersection(a: Bounds, b: Bounds, pixel: Lanes, min_gap: Lanes) -> Lanes:
    gap_x = minimum(a.x2, b.x2) - maximum(a.x1, b.x1)
    gap_y = minimum(a.y2, b.y2) - maximum(a.y1, b.y1)
    return where((gap_x >= min_gap) & (gap_y >= min_gap), (gap_x + pixel) * (gap_y + pixel), 0.0)


@inlined
def intersection_ceiling(a: Bounds, b: Bounds) -> Lanes:
    """A cheap upper bound for rotated boxes. The exact value is held below it, so testing it first changes nothing."""
    around = upright_intersection(a, b, splat(0.0), splat(0.0))
    return maximum(minimum(around, minimum(a.area, b.area)), 0.0)


@inlined
def _area_under_edge(x0: Lanes, y0: Lanes, x1: Lanes, y1: Lanes, half_w: Lanes, half_h: Lanes) -> Lanes:
    """Integrate y along an edge, with x and y both held inside the rectangle of these half sizes."""
    left, bottom = negative(half_w), negative(half_h)
    start, stop = clamp(x0, left, half_w), clamp(x1, left, half_w)
    run, rise = x1 - x0, y1 - y0
    y_start, y_stop = y0 + (start - x0) / run * rise, y0 + (stop - x0) / run * rise
    low, high = minimum(y_start, y_stop), maximum(y_start, y_stop)
    held_low, held_high = clamp(low, bottom, half_h), clamp(high, bottom, half_h)
    below, inside = maximum(minimum(high, bottom) - low, 0.0), held_high - held_low
    above = maximum(high - maximum(low, half_h), 0.0)
    span = (below + above) + inside
    weighted = (held_low * below + held_high * above) + (held_low + held_high) * 0.5 * inside
    return where(start == stop, 0.0, (stop - start) * where(span > 0.0, weighted / span, held_low))


@compiled
def rotated_intersection(kept: Frame, other: Frame, ceiling: Lanes) -> Lanes:
    """Walk round `other` in the frame of `kept`, where `kept` is upright (Green's theorem).

    It needs no polygon clipping, so shared edges and corners are not special cases.
    """
    dx, dy = other.x - kept.x, other.y - kept.y
    x, y = dx * kept.cos - dy * kept.sin, dx * kept.sin + dy * kept.cos
    cos, sin = other.cos * kept.cos + other.sin * kept.sin, other.cos * kept.sin - other.sin * kept.cos
    ux, uy, vx, vy = other.half_w * cos, other.half_w * sin, negative(other.half_h * sin), other.half_h * cos
    w, h = kept.half_w, kept.half_h
    # Without a separating axis, rounding would leave disjoint boxes a tiny intersection.
    apart = (absolute(x) >= w + (absolute(ux) + absolute(vx))) | (absolute(y) >= h + (absolute(uy) + absolute(vy)))
    apart |= absolute(x * cos + y * sin) >= other.half_w + (w * absolute(cos) + h * absolute(sin))
    apart |= absolute(y * cos - x * sin) >= other.half_h + (w * absolute(sin) + h * absolute(cos))
    x0, y0, x1, y1 = (x + ux) + vx, (y + uy) + vy, (x - ux) + vx, (y - uy) + vy
    x2, y2, x3, y3 = (x - ux) - vx, (y - uy) - vy, (x + ux) - vx, (y + uy) - vy
    area = _area_under_edge(x0, y0, x1, y1, w, h) + _area_under_edge(x1, y1, x2, y2, w, h)
    area += _area_under_edge(x2, y2, x3, y3, w, h) + _area_under_edge(x3, y3, x0, y0, w, h)
    return where(apart, 0.0, minimum(absolute(area), ceiling))
