"""Labelled boxes on a photo."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from boxsieve.client.model_client import Detection

_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart


def draw_detections(photo: Image.Image, detections: Sequence[Detection]) -> None:
    """Draw on `photo`. Labels go over all boxes, and the best detection's goes on top."""
    pen = ImageDraw.Draw(photo)
    text_size = max(max(photo.size) // 36, 11)
    font, margin = ImageFont.load_default(text_size), text_size // 5
    for detection in reversed(detections):
        pen.rectangle(_ordered(detection.box), outline=_colour(detection), width=max(text_size // 7, 2))
    for detection in reversed(detections):
        text = " ".join(f"{detection.label} {detection.score:.2f}".split())
        width, height = pen.textlength(text, font) + 2 * margin, text_size + 2 * margin
        left, top, _, _ = _ordered(detection.box)
        left, top = max(min(left, photo.width - width), 0), max(top - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=_colour(detection))
        pen.text((left + margin, top + height / 2), text, fill="black", font=font, anchor="lm")


def _ordered(box: Sequence[float]) -> tuple[float, float, float, float]:
    """NMS returns swapped corners as the network gave them, and Pillow refuses those."""
    x1, y1, x2, y2 = box
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def _colour(detection: Detection) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(detection.class_id * _GOLDEN_RATIO % 1, 0.6, 1))
