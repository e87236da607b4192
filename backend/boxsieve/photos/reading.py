"""Encoded photos as a viewer shows them. The server and the client share this, so they agree on every pixel."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from boxsieve.core.errors import BadValueError, BoxsieveError, RefusalError, import_extra
from boxsieve.photos.jpeg import JpegWithoutResolution, load_jpeg
from boxsieve.photos.orientation import QUARTER_TURNS, UPRIGHT, read_orientation, stored_size, turn_upright
from boxsieve.photos.png import significant_bits
from boxsieve.photos.tiff import Tiff, stated_bits

_BAND_PIXELS = 500_000
_MOST_HEIC_BOXES = 64  # a photo has about four at the top


def _open_heic(file: BinaryIO) -> Image.Image:
    """Phones store a grid of tiles. libheif leaves missing ones blank, and pi-heif cannot ask it to refuse."""
    size, end = file.seek(0, io.SEEK_END), 0
    for _ in range(_MOST_HEIC_BOXES):
        file.seek(min(end, size))
        head = file.read(16)
        length = int.from_bytes(head[:4])
        end += int.from_bytes(head[8:]) if length == 1 else length  # 1 says that a length of 64 bits follows
        if head[4:8] == b"mdat" and end > size:
            raise OSError(f"the file is truncated: it has {size:,} of its {end:,} bytes")
    file.seek(0)
    return import_extra("pi_heif", "client").HeifImageFile(file)


# How each format starts, and its reader. Pillow knows more, but some of the rest start other programs. Unlike
# `Image.open`, a reader says what is wrong with a file, and leaves the limit on pixels to the caller.
_READERS: dict[str, tuple[bytes, Callable[[BinaryIO], Image.Image]]] = {
    "JPEG": (rb"\xff\xd8\xff", JpegWithoutResolution),
    "PNG": (rb"\x89PNG\r\n\x1a\n", PngImageFile),
    "WEBP": (rb"RIFF.{4}WEBP", WebPImageFile),
    "TIFF": (rb"(II|MM)([*+]\0|\0[*+])", Tiff),
    "BMP": (rb"BM.{13}\0{3}", BmpImageFile),
    "GIF": (rb"GIF8[79]a", GifImageFile),
    "AVIF": (rb".{4}ftyp(.{4})*avi[fs]", AvifImageFile),
    "HEIC": (rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)", _open_heic),
}
FORMATS = tuple(_READERS)


class NotAPhotoError(BadValueError):
    """The file is in none of the formats, unlike a photo that is damaged or too large."""


def open_photo(file: BinaryIO, name: str) -> Image.Image:
    """Read only the header, so that the caller can refuse a photo by its size. A `ValueError` starts with `name`."""
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    for signature, reader in _READERS.values():
        if re.match(signature, start, re.DOTALL):
            with _refusing(name):
                return reader(file)
    raise NotAPhotoError(name, f"not a photo: expected one of {', '.join(FORMATS)}")


def upright_size(header: Image.Image) -> tuple[int, int]:
    """Return the width and height that `decode_photo` gives, without decoding."""
    width, height = stored_size(header)
    return (height, width) if read_orientation(header) in QUARTER_TURNS else (width, height)


def decode_photo(photo: Image.Image, name: str) -> Image.Image:
    """Return an opened photo upright and in RGB, with white behind transparent pixels."""
    return as_shown(*load_photo(photo, name), name)


def decode_in_place(photo: Image.Image, name: str, grey: bool) -> Image.Image:
    """As `decode_photo`, with no second copy of a photo in RGBA: it keeps that mode, and becomes opaque.

    With `grey`, the colours are equal: as OpenCV reads grey, which for a JPEG is its own luma.
    """
    if grey:
        photo.draft("L", None)
    photo, orientation = load_photo(photo, name)
    with _refusing(name):
        turn_upright(photo, orientation)
        if photo.mode == "RGB" and not photo.has_transparency_data and not grey:
            return photo
        if photo.mode == "L":
            return photo.convert("RGB")
        shown = photo if photo.mode in ("RGB", "RGBA") else Image.new("RGB", photo.size)
        rows = max(_BAND_PIXELS // photo.width, 1)
        for top in range(0, photo.height, rows):
            band = _on_white(photo.crop((0, top, photo.width, min(top + rows, photo.height))))
            shown.paste(band.convert("RGB").convert("L") if grey else band, (0, top))
        return shown


def load_photo(photo: Image.Image, name: str) -> tuple[Image.Image, int]:
    """Decode an opened photo. Return its pixels, and the EXIF orientation that is still to be applied to them."""
    if photo.mode in ("I", "F"):
        raise BadValueError(name, "expected 8 or 16 bits per sample, got signed or 32-bit ones, whose range is unknown")
    with _refusing(name):
        orientation, bits = read_orientation(photo), None
        if isinstance(photo, JpegImageFile):
            photo = load_jpeg(photo)
        elif isinstance(photo, PngImageFile):
            bits = significant_bits(photo)
        elif isinstance(photo, TiffImageFile):  # its reader turns as it loads, but knows only a well-formed tag
            turn_upright(photo, orientation)
            orientation, bits = UPRIGHT, stated_bits(photo)
        photo.load()
        return _with_8_bits(photo, bits), orientation


def as_shown(photo: Image.Image, orientation: int, name: str) -> Image.Image:
    """Return loaded pixels, or a part of them, upright and in RGB. This may change `photo`."""
    with _refusing(name):
        turn_upright(photo, orientation)
        shown = _on_white(photo)
        return shown if shown.mode == "RGB" else shown.convert("RGB")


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


def _with_8_bits(photo: Image.Image, bits: int | None) -> Image.Image:
    """`bits` is how many the file says that it uses of 16. Some cameras' programs leave such samples unscaled."""
    if photo.mode.startswith("I;16"):  # `convert` would clip these to 255
        samples = np.asarray(photo)
        shift = bits - 8 if bits and _are_unscaled(samples, bits, photo.format) else 8
        pixels = np.right_shift(samples, shift, out=np.empty(samples.shape, np.uint8), casting="unsafe")
        return Image.fromarray(~pixels if getattr(photo, "is_negative", False) else pixels)
    # Of colours, Pillow keeps only each sample's top byte.
    if bits and max(high for _, high in photo.getextrema()[:3]) < 2 ** (bits - 8):  # type: ignore[misc]
        raise ValueError(f"its colours seem to be {bits}-bit values in 16-bit samples: scale them to the full range")
    return photo


def _are_unscaled(samples: np.ndarray, bits: int, format: str | None) -> bool:
    """PNG's rule is to scale. A dark picture is then as low, but its spare bits hold only what scaling puts there."""
    if samples.max() >> bits:
        return False
    values = np.unique(samples).astype(np.int64) if format == "PNG" else None
    return values is None or bool((values > np.ceil((values >> (16 - bits)) * 65535 / (2**bits - 1))).any())


def _on_white(photo: Image.Image) -> Image.Image:
    """Return it in RGB, or in RGBA with no transparent pixel."""
    mode = "RGBA" if photo.has_transparency_data else "RGB"
    colours = photo if photo.mode == mode else photo.convert(mode)
    return Image.alpha_composite(Image.new(mode, photo.size, "white"), colours) if mode == "RGBA" else colours
