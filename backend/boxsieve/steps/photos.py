"""Encoded photos as a viewer shows them. The server and the client share this, so they agree on every pixel."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from boxsieve.core.errors import BadValueError

# Pillow reads more, but some of the rest start other programs, which no request should be able to do.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")


class NotAPhotoError(BadValueError):
    """The file is in none of the formats, unlike a photo that is damaged or too large."""


def open_photo(file: BinaryIO, name: str) -> Image.Image:
    """Read only the header, so that the caller can refuse a photo by its size. A `ValueError` starts with `name`."""
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise NotAPhotoError(name, f"not a photo: expected one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise BadValueError(name, f"the photo has too many pixels: {error}") from error
    except Exception as error:  # Pillow's readers raise many types on damaged files
        raise BadValueError(name, f"the photo cannot be read: {error}") from error


def decode_photo(photo: Image.Image, name: str) -> Image.Image:
    """Return an opened photo upright and in RGB, with white behind transparent pixels."""
    if photo.mode in ("I", "F"):
        raise BadValueError(name, "expected 8 or 16 bits per sample, got signed or 32-bit ones, whose range is unknown")
    try:
        ImageOps.exif_transpose(photo, in_place=True)  # this also decodes
        return _as_rgb(photo)
    except Exception as error:
        raise BadValueError(name, f"the photo cannot be read: {error}") from error


def _as_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith("I;16"):  # `convert` clips these to 255 instead of scaling them
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    if not photo.has_transparency_data:
        return photo if photo.mode == "RGB" else photo.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")
