"""A detection, and how it is drawn: a labelled box, with its mask and keypoints."""

import colorsys
import functools
import importlib.util
import io
import logging
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont, features

from boxsieve.core.errors import import_extra
from boxsieve.photos.run_lengths import decode_patch

_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes apart
_MASK_OPACITY = 110  # of 255
_LEAST_CONFIDENCE = 0.25  # of a keypoint that is drawn
_LONGEST_JPEG_SIDE = 65_500
_NO_GLYPH = "\uffff"  # not a character, so every font gives its box
_TRIAL_SIZE = 24
_RIGHT_TO_LEFT = ("R", "AL")


class Classification(NamedTuple):
    """An attached classifier's best class for an object."""

    label: str
    class_id: int
    score: float  # as the network gave it: a probability only if it ends in a softmax or a sigmoid


class Detection(NamedTuple):
    """One object, in plain values."""

    label: str
    class_id: int
    score: float
    box: list[float]  # x1, y1, x2, y2
    keypoints: list[list[float]] | None = None  # x, y, confidence
    corners: list[list[float]] | None = None  # x, y of an oriented box
    mask: bytes | None = None  # COCO's compressed run lengths, at the photo's size
    attributes: dict[str, Any] | None = None  # its row of each further output, such as an attached network's
    classified: dict[str, Classification] | None = None  # by each attached classifier that ran on it


def draw_detections(photo: Image.Image, detections: Sequence[Detection]) -> None:
    """Draw on `photo`. Labels go over all boxes, and the best detection's goes on top."""
    pen = ImageDraw.Draw(photo)
    text_size = max(min(max(photo.size) // 36, min(photo.size) // 12), 11)  # on a strip, the short side decides
    margin = text_size // 5
    for detection in reversed(detections):
        if detection.mask is not None:
            patch, x = decode_patch(detection.mask, photo.height)
            photo.paste(_colour(detection), (x, 0), Image.fromarray(patch * np.uint8(_MASK_OPACITY)))
    for detection in reversed(detections):
        _draw_outline(pen, detection, max(text_size // 7, 2))
    for detection in reversed(detections):
        text, font = lettering(_caption(detection), text_size)
        width, height = pen.textlength(text, font) + 2 * margin, text_size + 2 * margin
        left, top, _, _ = _ordered(detection.box)
        left, top = max(min(left, photo.width - width), 0), max(top - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=_colour(detection))
        pen.text((left + margin, top + height / 2), text, fill="black", font=font, anchor="lm")


def encode_picture(picture: Image.Image) -> tuple[bytes, str]:
    """Return a JPEG, or a PNG if JPEG cannot hold the picture, with its suffix."""
    file, fits = io.BytesIO(), max(picture.size) <= _LONGEST_JPEG_SIDE
    picture.save(file, "JPEG" if fits else "PNG", quality=90)
    return file.getvalue(), ".jpg" if fits else ".png"


def _caption(detection: Detection) -> str:
    best = (f"{each.label} {each.score:.2f}" for each in (detection.classified or {}).values())
    parts = [f"{detection.label} {detection.score:.2f}", *best]
    return " ".join(", ".join(parts).split())


def _draw_outline(pen: ImageDraw.ImageDraw, detection: Detection, width: int) -> None:
    colour, radius = _colour(detection), 1.5 * width
    if detection.corners is None:
        pen.rectangle(_ordered(detection.box), outline=colour, width=width)
    else:
        pen.line([(x, y) for x, y in (*detection.corners, *detection.corners[:2])], colour, width, "curve")
    for x, y, confidence in detection.keypoints or ():
        if confidence >= _LEAST_CONFIDENCE:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour, outline="black")


def _ordered(box: Sequence[float]) -> tuple[float, float, float, float]:
    """NMS returns swapped corners as the network gave them, and Pillow refuses those."""
    x1, y1, x2, y2 = box
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def _colour(detection: Detection) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(detection.class_id * _GOLDEN_RATIO % 1, 0.6, 1))


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return the text to draw and its font. Letters that the font lacks are spelt in ASCII."""
    if text.isascii():
        return text, _font("ascii", size)
    text = unicodedata.normalize("NFC", text)
    if not _has_fonts():
        return anyascii(text), _font("ascii", size)
    family = min(("alphabets", "cjk"), key=lambda family: sum(not _has(family, each) for each in text))
    letters = (each if _has(family, each) else anyascii(each) for each in text)
    return "".join(letters), _font(family, size)


@functools.cache
def _has_fonts() -> bool:
    """Packages bring them, since a server's system often has none."""
    if all(map(importlib.util.find_spec, ("pymupdf_fonts", "noto_cjk_sans_jp_regular"))):
        return True
    logging.getLogger("boxsieve.client").warning(
        "Labels are spelt in ASCII: for their own letters, add boxsieve's 'fonts' extra"
    )
    return False


@functools.lru_cache(maxsize=4096)
def _has(family: str, letter: str) -> bool:
    if unicodedata.bidirectional(letter) in _RIGHT_TO_LEFT and not features.check("raqm"):
        return False  # without the system's FriBiDi, Pillow would write it backwards
    font = _font(family, _TRIAL_SIZE, ImageFont.Layout.BASIC)  # Raqm would add a dotted circle to a lone vowel sign
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_GLYPH))


@functools.lru_cache(maxsize=16)
def _font(family: str, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if family == "alphabets":  # FiraGO
        return ImageFont.truetype(
            io.BytesIO(import_extra("pymupdf_fonts", "fonts").myfont("figo")), size, layout_engine=layout
        )
    if family == "cjk":  # Noto Sans CJK, whose Japanese edition also has the Chinese and Korean characters
        return ImageFont.truetype(
            str(import_extra("noto_cjk_sans_jp_regular", "fonts").FONT_PATH), size, layout_engine=layout
        )
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
