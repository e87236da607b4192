"""Encoded photos as a viewer shows them. The server and the client share this, so they agree on every pixel."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile

from boxsieve.core.errors import BadValueError, BoxsieveError, RefusalError
from boxsieve.photos.formats.heic import BRANDS, open_heic
from boxsieve.photos.formats.jpeg import JpegWithoutResolution, load_jpeg
from boxsieve.photos.formats.orientation import QUARTER_TURNS, UPRIGHT, read_orientation, stored_size, turn_upright
from boxsieve.photos.formats.png import load_png
from boxsieve.photos.formats.samples import top_bits
from boxsieve.photos.formats.tiff import DeepTiff, is_misread

# Pillow reads more, but some of the rest start other programs, which no request should be able to do.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
FORMATS = (*PILLOW_FORMATS, "HEIC")


class NotAPhotoError(BadValueError):
    """The file is in none of the formats, unlike a photo that is damaged or too large."""


def open_photo(file: BinaryIO, name: str) -> Image.Image:
    """Read only the header, so that the caller can refuse a photo by its size. A `ValueError` starts with `name`."""
    with _refusing(name):
        try:
            photo = Image.open(file, formats=PILLOW_FORMATS)
        except UnidentifiedImageError:
            return _open_other(file, name)
        if isinstance(photo, TiffImageFile) and is_misread(photo):
            return DeepTiff(file)
        return photo


def upright_size(header: Image.Image) -> tuple[int, int]:
    """Return the width and height that `decode_photo` gives, without decoding."""
    width, height = stored_size(header)
    return (height, width) if read_orientation(header) in QUARTER_TURNS else (width, height)


def decode_photo(photo: Image.Image, name: str) -> Image.Image:
    """Return an opened photo upright and in RGB, with white behind transparent pixels."""
    return as_shown(*load_photo(photo, name), name)


def load_photo(photo: Image.Image, name: str) -> tuple[Image.Image, int]:
    """Decode an opened photo. Return its pixels, and the EXIF orientation that is still to be applied to them."""
    if photo.mode in ("I", "F"):
        raise BadValueError(name, "expected 8 or 16 bits per sample, got signed or 32-bit ones, whose range is unknown")
    with _refusing(name):
        orientation = read_orientation(photo)
        if isinstance(photo, JpegImageFile):
            photo = load_jpeg(photo)
        elif isinstance(photo, PngImageFile):
            photo = load_png(photo)
        elif isinstance(photo, TiffImageFile):  # its reader turns as it loads, but knows only a well-formed tag
            turn_upright(photo, orientation)
            orientation = UPRIGHT
        photo.load()
        return photo, orientation


def as_shown(photo: Image.Image, orientation: int, name: str) -> Image.Image:
    """Return loaded pixels, or a part of them, upright and in RGB. This may change `photo`."""
    with _refusing(name):
        turn_upright(photo, orientation)
        return _as_rgb(photo)


def _open_other(file: BinaryIO, name: str) -> Image.Image:
    """A reader that is called directly also says what is wrong with a file, which `Image.open` does not."""
    file.seek(0)
    start = file.read(12)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):
        return JpegWithoutResolution(file)
    if start.startswith(tuple(PREFIXES)):
        return DeepTiff(file)
    if start[4:8] == b"ftyp" and start[8:] in BRANDS:
        return open_heic(file)
    raise NotAPhotoError(name, f"not a photo: expected one of {', '.join(FORMATS)}")


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (RefusalError, BoxsieveError):
        raise
    except Image.DecompressionBombError as error:
        raise BadValueError(name, f"the photo has too many pixels: {error}") from error
    except Exception as error:  # the readers raise many types on damaged files
        raise BadValueError(name, f"the photo cannot be read: {str(error).strip()}") from error


def _as_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith("I;16"):  # `convert` clips these to 255 instead of scaling them
        photo = Image.fromarray(top_bits(np.asarray(photo), 16))
    if not photo.has_transparency_data:
        return photo if photo.mode == "RGB" else photo.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")
