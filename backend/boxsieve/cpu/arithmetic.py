"""Functions that libraries round differently, in plain float32 steps. `cuda/kernels` repeats them step for step."""

import math

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.intrinsics import Lanes, Mask, absolute, floor, negative, power_of_two, where

DEGREES_PER_RADIAN = 180 / math.pi


@inlined
def minimum(a: Lanes, b: Lanes) -> Lanes:
    """`b` if either is NaN."""
    return where(a < b, a, b)


@inlined
def maximum(a: Lanes, b: Lanes) -> Lanes:
    """`b` if either is NaN."""
    return where(a > b, a, b)


@inlined
def clamp(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """A NaN value stays NaN, a NaN bound does nothing, and `low` wins over `high`."""
    return maximum(low, minimum(high, value))


@inlined
def is_finite(value: Lanes) -> Mask:
    return absolute(value) < math.inf


@inlined
def exp(x: Lanes) -> Lanes:
    x = clamp(x, -104.0, 89.0)
    twos = floor(x * 1.442695041 + 0.5)
    r = (x - twos * 0.693359375) - twos * -2.12194440e-4  # log(2) in two parts; the first product is exact
    series = ((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5
    half = floor(twos * 0.5)  # two steps reach the denormals and infinity
    return ((series * (r * r) + r) + 1.0) * power_of_two(half) * power_of_two(twos - half)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    return 1.0 / (exp(negative(x)) + 1.0)


@inlined
def sin_cos(degrees: Lanes) -> tuple[Lanes, Lanes]:
    """Exact at multiples of 90."""
    quarters = floor(degrees / 90.0 + 0.5)
    r = clamp((degrees - quarters * 90.0) * (math.pi / 180), -1.0, 1.0)
    square = r * r
    sin = (((square * (1 / 362880) - 1 / 5040) * square + 1 / 120) * square - 1 / 6) * square * r + r
    cos = ((((square * (-1 / 3628800) + 1 / 40320) * square - 1 / 720) * square + 1 / 24) * square - 0.5) * square + 1.0
    quadrant = quarters - floor(quarters * 0.25) * 4.0
    odd = (quadrant == 1.0) | (quadrant == 3.0)
    sin, cos = where(odd, cos, sin), where(odd, negative(sin), cos)
    return where(quadrant >= 2.0, negative(sin), sin), where(quadrant >= 2.0, negative(cos), cos)


@inlined
def angle_degrees(sin: Lanes, cos: Lanes) -> Lanes:
    """The inverse of `sin_cos`, from -180 to 180, for a unit vector."""
    a, b = absolute(sin), absolute(cos)
    tangent = minimum(a, b) / maximum(a, b)
    far = tangent > 0.41421356  # beyond 22.5 degrees, measure from 45
    t = where(far, (tangent - 1.0) / (tangent + 1.0), tangent)
    square = t * t
    series = (((square * (-1 / 15) + 1 / 13) * square - 1 / 11) * square + 1 / 9) * square - 1 / 7
    series = ((series * square + 1 / 5) * square - 1 / 3) * square * t + t
    degrees = series * DEGREES_PER_RADIAN + where(far, 45.0, 0.0)
    degrees = where(a > b, 90.0 - degrees, degrees)
    degrees = where(cos < 0.0, 180.0 - degrees, degrees)
    return where(sin < 0.0, negative(degrees), degrees)
