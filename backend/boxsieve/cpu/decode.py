"""From a candidate's numbers to its box, eight at a time. `cuda/kernels` repeats it step for step."""

import math
from typing import NamedTuple

import numpy as np

from boxsieve.core.job import Clip, Coding, Shape
from boxsieve.cpu.arithmetic import (
    DEGREES_PER_RADIAN,
    angle_degrees,
    clamp,
    exp,
    is_finite,
    maximum,
    minimum,
    sin_cos,
)
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import Lanes, Mask, Pointer, absolute, bits, floor, negative, splat, sqrt, where
from boxsieve.cpu.memory import Record
from boxsieve.cpu.overlap import AREA, CENTRE_X, CENTRE_Y, COS, HALF_H, HALF_W, SIN, X1, X2, Y1, Y2

# Where the inputs of eight candidates lie in a block of `NUMBER_FIELDS` lanes.
BOX, ANCHOR, VARIANCE, NUMBER_FIELDS = 0, 6, 11, 15
OUTPUT_FIELDS = 5
_LARGEST_SIZE_DELTA = math.log(1000 / 16)

Four = tuple[Lanes, Lanes, Lanes, Lanes]


class ImageInfo(NamedTuple):
    height: np.float32
    width: np.float32
    scale: np.float32


@inlined
def _four(numbers: Pointer, first: int) -> Four:
    return numbers[first], numbers[first + 1], numbers[first + 2], numbers[first + 3]


@inlined
def _all_finite(box: Four) -> Mask:
    return is_finite(box[0]) & is_finite(box[1]) & is_finite(box[2]) & is_finite(box[3])


@inlined
def _ordered(box: Four) -> Four:
    """A NaN corner stays in the result."""
    x1, y1, x2, y2 = box
    return minimum(x2, x1), minimum(y2, y1), maximum(x1, x2), maximum(y1, y2)


@inlined
def _corners(box: Four, pixel: Lanes) -> Four:
    x, y, w, h = box
    return x - w * 0.5, y - h * 0.5, (x + w * 0.5) - pixel, (y + h * 0.5) - pixel


@compiled
def _apply_deltas(rule: Record, numbers: Pointer, has_variances: bool, info: ImageInfo) -> Four:
    """Return the centre and size."""
    x, y, w, h = _four(numbers, ANCHOR)
    dx, dy, dw, dh = _four(numbers, BOX)
    if has_variances:
        vx, vy, vw, vh = _four(numbers, VARIANCE)
        dx, dy, dw, dh = dx * vx, dy * vy, dw * vw, dh * vh
    if rule.coding == Coding.DELTAS:
        dx, dy = dx / rule.weight_x, dy / rule.weight_y
        dw, dh = minimum(_LARGEST_SIZE_DELTA, dw / rule.weight_w), minimum(_LARGEST_SIZE_DELTA, dh / rule.weight_h)
        if rule.clip == Clip.UNSCALED:
            x, y, w, h = x / info.scale, y / info.scale, w / info.scale, h / info.scale
        if rule.box_shape == Shape.UPRIGHT:
            w, h = (w - x) + rule.pixel, (h - y) + rule.pixel
            x, y = x + w * 0.5, y + h * 0.5
    return dx * w + x, dy * h + y, exp(dw) * w, exp(dh) * h


@inlined
def _clipped(rule: Record, box: Four, info: ImageInfo) -> Four:
    width, height = splat(info.width), splat(info.height)
    if rule.clip == Clip.TRUNCATED:
        width, height = floor(width), floor(height)
    elif rule.clip == Clip.UNSCALED:
        width, height = floor(width / info.scale + 0.5), floor(height / info.scale + 0.5)
    right, bottom = width - rule.pixel, height - rule.pixel
    return clamp(box[0], 0.0, right), clamp(box[1], 0.0, bottom), clamp(box[2], 0.0, right), clamp(box[3], 0.0, bottom)


@inlined
def _passes_filter(rule: Record, x: Lanes, y: Lanes, w: Lanes, h: Lanes, info: ImageInfo) -> Mask:
    if rule.clip == Clip.TRUNCATED:
        least = rule.min_size * info.scale
        return (w >= least) & (h >= least) & (x < info.width) & (y < info.height)
    return (w >= rule.min_size) & (h >= rule.min_size)


@inlined
def _write_output(rule: Record, output: Pointer, box: Four, info: ImageInfo) -> None:
    scale = info.scale if rule.rescale else np.float32(1)
    output[0], output[1], output[2], output[3] = box[0] * scale, box[1] * scale, box[2] * scale, box[3] * scale


@inlined
def decode_upright(
    rule: Record, numbers: Pointer, has_variances: bool, info: ImageInfo, block: Pointer, output: Pointer
) -> int:
    """Fill `block` for IoU and `output` for packing. Return a bit for each box that is not dropped."""
    box = _four(numbers, BOX)
    if rule.coding == Coding.CENTRE_SIZE:
        box = _corners(box, splat(0.0))
    elif rule.coding == Coding.CORNER_OFFSETS:
        box, anchor = _ordered(box), _ordered(_four(numbers, ANCHOR))
        box = box[0] + anchor[0], box[1] + anchor[1], box[2] + anchor[2], box[3] + anchor[3]
    elif rule.coding != Coding.AS_GIVEN:
        box = _corners(_apply_deltas(rule, numbers, has_variances, info), splat(rule.pixel))
    valid = _all_finite(box)
    if rule.clip != Clip.NONE:
        box = _clipped(rule, box, info)
    _write_output(rule, output, box, info)
    x1, y1, x2, y2 = _ordered(box) if rule.order_corners else box
    w, h = (x2 - x1) + rule.pixel, (y2 - y1) + rule.pixel
    block[X1], block[Y1], block[X2], block[Y2], block[AREA] = x1, y1, x2, y2, w * h
    return bits(valid & _passes_filter(rule, x1 + w * 0.5, y1 + h * 0.5, w, h, info))


@inlined
def _clipped_if_level(rule: Record, box: Four, angle: Lanes, info: ImageInfo) -> Four:
    x, y, w, h = box
    reach_x, reach_y = (w - rule.pixel) * 0.5, (h - rule.pixel) * 0.5
    x1, y1, x2, y2 = _clipped(rule, (x - reach_x, y - reach_y, x + reach_x, y + reach_y), info)
    level = absolute(angle) <= rule.clip_angle
    x, y = where(level, (x1 + x2) * 0.5, x), where(level, (y1 + y2) * 0.5, y)
    return x, y, where(level, (x2 - x1) + rule.pixel, w), where(level, (y2 - y1) + rule.pixel, h)


@compiled
def decode_rotated(rule: Record, numbers: Pointer, info: ImageInfo, block: Pointer, output: Pointer) -> int:
    """As `decode_upright`, but the block's bounds are left to `write_rotated_bounds`."""
    box, angle = _four(numbers, BOX), numbers[BOX + 4]
    if rule.box_shape == Shape.TURNED_CORNERS:
        x1, y1, x2, y2 = box
        sin, cos = numbers[BOX + 4], numbers[BOX + 5]
        length = sqrt(sin * sin + cos * cos)  # a network's sine and cosine need not be a unit vector
        sin, cos = where(length > 0.0, negative(sin) / length, 0.0), where(length > 0.0, cos / length, 1.0)
        box = (x1 + x2) * 0.5, (y1 + y2) * 0.5, (x2 - x1) * length, (y2 - y1) * length
        valid, angle = _all_finite(box), angle_degrees(sin, cos)
    else:
        if rule.coding == Coding.ANGLE_APART:
            angle = numbers[ANCHOR]
        elif rule.coding == Coding.DELTAS:
            box = _apply_deltas(rule, numbers, False, info)
            angle = numbers[ANCHOR + 4] + angle * DEGREES_PER_RADIAN
            period = rule.angle_high - rule.angle_low
            angle = where(angle < rule.angle_low, angle + period, where(angle > rule.angle_high, angle - period, angle))
        valid = _all_finite(box) & is_finite(angle)
        if rule.clip != Clip.NONE:
            box = _clipped_if_level(rule, box, angle, info)
        sin, cos = sin_cos(angle * rule.angle_to_degrees)
    _write_output(rule, output, box, info)
    output[4] = angle
    x, y, w, h = box
    block[CENTRE_X], block[CENTRE_Y], block[HALF_W], block[HALF_H] = x, y, absolute(w) * 0.5, absolute(h) * 0.5
    block[AREA], block[SIN], block[COS] = w * h, sin, cos
    return bits(valid & _passes_filter(rule, x, y, w, h, info))
