"""A caller's photo in any of its forms, and the bytes that carry it to a server."""

import io
import mimetypes
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageFile

from boxsieve.core.errors import BadTypeError, BadValueError
from boxsieve.core.stream_address import is_url, without_secrets
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.orientation import QUARTER_TURNS, UPRIGHT
from boxsieve.photos.reading import FORMATS, as_shown, load_photo, open_photo, upright_size

PhotoLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray

_BMP_HEADER_BYTES = 54
# The orientations in which an axis of the upright photo runs against the stored one that it lies along.
_X_REVERSED, _Y_REVERSED = (2, 3, 6, 7), (3, 4, 7, 8)
_BAND_PIXELS = 4_000_000


class NamedBytes(io.BytesIO):
    """An encoded photo that errors call by a name."""

    def __init__(self, encoded: bytes, name: str) -> None:
        super().__init__(encoded)
        self.name = name


class Pixels(NamedTuple):
    """A decoded photo that is held once. Every method turns and converts a piece: a new image, upright and in RGB."""

    name: str
    size: tuple[int, int]  # upright
    stored: Image.Image | np.ndarray
    orientation: int = UPRIGHT

    def crop(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        if isinstance(self.stored, np.ndarray):
            return Image.fromarray(self.stored[top:bottom, left:right])
        if self.orientation in _X_REVERSED:
            left, right = self.size[0] - right, self.size[0] - left
        if self.orientation in _Y_REVERSED:
            top, bottom = self.size[1] - bottom, self.size[1] - top
        box = (top, left, bottom, right) if self.orientation in QUARTER_TURNS else (left, top, right, bottom)
        part = self.stored.crop(box)
        if part.mode == "La":  # no file has it, and Pillow converts it only to LA
            part = part.convert("LA")
        return as_shown(part, self.orientation, self.name)

    def whole(self, factor: int = 1) -> Image.Image:
        """With `factor`, each square of that side becomes its mean."""
        width, height = self.size
        if factor == 1 and width * height <= _BAND_PIXELS:
            return self.crop(0, 0, width, height)
        whole = Image.new("RGB", reduced_size(self.size, factor))
        rows = factor * max(_BAND_PIXELS // (width * factor), 1)
        for top in range(0, height, rows):
            whole.paste(self.crop(0, top, width, min(top + rows, height)).reduce(factor), (0, top // factor))
        return whole


class Photo(NamedTuple):
    name: str  # for errors
    size: tuple[int, int]  # upright width and height
    source: bytes | Path | Pixels  # a file stays on disk only if it is too large to send

    @property
    def held_bytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.decoded_bytes

    @property
    def decoded_bytes(self) -> int:
        return 4 * self.size[0] * self.size[1]

    def decode(self) -> Pixels:
        if isinstance(self.source, Pixels):
            return self.source
        with io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb") as file:
            return Pixels(self.name, self.size, *load_photo(open_photo(file, self.name), self.name))

    def encode(self, limits: PhotoLimits) -> bytes:
        """Return a file as it is, and pixels without loss. What the model would refuse is not sent."""
        limits.check_pixels(self.name, *self.size)
        source = self.source
        if isinstance(source, Path):
            limits.check_bytes(self.name, source.stat().st_size)
            return source.read_bytes()
        encoded = source if isinstance(source, bytes) else encode_pixels(source.whole(), limits)
        limits.check_bytes(self.name, len(encoded))
        return encoded


def read_photo(photo: PhotoLike, unnamed: str, *, copy: bool = False, most_bytes: int | None = None) -> Photo:
    """Check a photo and learn its size, without decoding a file. With `copy`, its owner may then reuse or close it."""
    if isinstance(photo, np.ndarray):
        _check_array(photo, unnamed)
        size = photo.shape[1], photo.shape[0]
        return Photo(unnamed, size, Pixels(unnamed, size, photo.copy() if copy else photo))
    if isinstance(photo, Image.Image):
        return _read_image(photo, os.fsdecode(getattr(photo, "filename", "")) or unnamed, copy)
    if isinstance(photo, bytes | bytearray | memoryview):
        return _read_file(io.BytesIO(photo), unnamed)
    if isinstance(photo, str) and is_url(photo):
        raise BadValueError(without_secrets(photo), "expected a photo, got a URL: for a stream, call detect_live")
    if isinstance(photo, str | os.PathLike):
        path = Path(photo)
        with path.open("rb") as file:
            if most_bytes is not None and path.stat().st_size > most_bytes:
                return Photo(str(path), upright_size(open_photo(file, str(path))), path)
            return _read_file(file, str(path))
    if hasattr(photo, "read") and not isinstance(photo, io.TextIOBase):
        name = getattr(photo, "name", None)
        return _read_file(photo, name if isinstance(name, str) else unnamed)
    expected = "a path, encoded bytes, a binary file, a PIL image or a NumPy array"
    raise BadTypeError(unnamed, f"expected {expected}, got {type(photo).__name__}")


def encode_pixels(image: Image.Image, limits: PhotoLimits) -> bytes:
    """Compressing takes forty times as long as copying, so it is only for pixels that would be too many bytes."""
    file = io.BytesIO()
    if fits_uncompressed(image.size, limits):
        image.save(file, "BMP")
    else:
        image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def fits_uncompressed(size: tuple[int, int], limits: PhotoLimits) -> bool:
    width, height = size
    return _BMP_HEADER_BYTES + (3 * width + 3) // 4 * 4 * height <= limits.photo_bytes


def reduced_size(size: tuple[int, int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)


def is_named_as_photo(path: Path) -> bool:
    """Also in a format that cannot be read, so that such a photo fails aloud."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    return media_type.startswith("image/") or Image.registered_extensions().get(path.suffix.lower()) in FORMATS


def _check_array(array: np.ndarray, name: str) -> None:
    if array.dtype != np.uint8:
        raise BadTypeError(name, f"expected uint8 pixels from 0 to 255, got {array.dtype}, whose range is unknown")
    if array.ndim != 3 or array.shape[2] != 3 or not array.size:
        hint = ": pass array.transpose(1, 2, 0)" if array.ndim == 3 and len(array) == 3 and array.size else ""
        raise BadValueError(name, f"expected RGB pixels of shape [height,width,3], got {list(array.shape)}{hint}")


def _read_image(image: Image.Image, name: str, copy: bool) -> Photo:
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise BadValueError(name, "the image's file was closed before its pixels were loaded")
    stored, orientation = load_photo(image, name)
    size = stored.size[::-1] if orientation in QUARTER_TURNS else stored.size
    if not all(size):
        raise BadValueError(name, f"expected a photo with pixels, got one of {size[0]} x {size[1]}")
    return Photo(name, size, Pixels(name, size, stored.copy() if copy else stored, orientation))


def _read_file(opened: BinaryIO, name: str) -> Photo:
    file = opened if opened.seekable() else io.BytesIO(opened.read())
    size = upright_size(open_photo(file, name))  # first, so that a video is never read whole
    file.seek(0)
    return Photo(name, size, file.read())
