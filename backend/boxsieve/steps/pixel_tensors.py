"""Scaled photos as the tensors that pass between two models: a third of the bytes of a float canvas, or less."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.steps.canvas import Canvas, CanvasPlacement
from boxsieve.steps.model_config import TensorConfig
from boxsieve.steps.normalizer import ScaledPhoto

PIXELS, PLACEMENT = "scaled_pixels", "canvas_placement"
PIXEL_TENSORS = {
    PIXELS: TensorConfig("TYPE_UINT8", (-1, -1, 4)),  # each photo from the top left, as `ScaledPhoto.pixels`
    PLACEMENT: TensorConfig("TYPE_INT32", (5,)),  # its left, top, width and height, and the canvas's checksum
}


def to_tensors(photos: Sequence[ScaledPhoto], canvas: Canvas) -> dict[str, np.ndarray]:
    if len(photos) == 1:
        pixels = photos[0].pixels[None]
    else:
        pixels = np.zeros((len(photos), *np.max([photo.pixels.shape for photo in photos], axis=0)), np.uint8)
        for target, (source, placement) in zip(pixels, photos, strict=True):
            target[: placement.height, : placement.width] = source
    return {PIXELS: pixels, PLACEMENT: np.array([(*photo.placement, _checksum(canvas)) for photo in photos], np.int32)}


def from_tensors(pixels: np.ndarray, placements: np.ndarray, canvas: Canvas) -> list[ScaledPhoto]:
    photos = []
    for source, (left, top, width, height, checksum) in zip(pixels, placements.tolist(), strict=True):
        on_canvas = 0 <= left < left + width <= canvas.width and 0 <= top < top + height <= canvas.height
        if not on_canvas or height > source.shape[0] or width > source.shape[1]:
            raise BadValueError(
                PLACEMENT,
                f"expected an area within the canvas and of at most {PIXELS}' size, got {[left, top, width, height]}",
            )
        if checksum != _checksum(canvas):
            raise BadValueError(
                PLACEMENT,
                "the photo was prepared for another canvas: give this model and the preprocessing "
                "the same size, mean, std, pixel_range, pad_value and channel_order",
            )
        photos.append(
            ScaledPhoto(np.ascontiguousarray(source[:height, :width]), CanvasPlacement(left, top, width, height))
        )
    return photos


@functools.cache
def _checksum(canvas: Canvas) -> int:
    """Both models' configs describe the canvas, and an edit to one alone must not pass unnoticed."""
    form = f"{canvas.height} {canvas.width} {canvas.channel_order}{canvas.stride or ''}".encode()
    return zlib.crc32(form + canvas.value_table().tobytes()) >> 1
