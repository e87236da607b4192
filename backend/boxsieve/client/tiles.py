"""Cutting a photo into overlapping tiles."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from boxsieve.client.inputs import Photo, encode_pixels, fits_uncompressed
from boxsieve.core.errors import BadValueError
from boxsieve.steps.limits import PhotoLimits

_MOST_TILES = 20_000
_MOST_PIXELS = 1_000_000_000  # no server sees the whole of such a photo, so its limit cannot guard the client
_BAND_PIXELS = 4_000_000


class View(NamedTuple):
    """The part of a photo that one request shows, in the photo's pixels."""

    left: int
    top: int
    right: int
    bottom: int
    factor: int = 1  # the side of the square of pixels that becomes one

    @property
    def size(self) -> tuple[int, int]:
        """As it is sent."""
        return -((self.left - self.right) // self.factor), -((self.top - self.bottom) // self.factor)


class TiledPhoto:
    """`views` are the whole photo and then its tiles. The pixels are held once."""

    def __init__(self, photo: Photo, tile: int, overlap: float, limits: PhotoLimits) -> None:
        self._photo, self._limits = photo, limits
        width, height = photo.size
        if width * height > _MOST_PIXELS:
            raise BadValueError(
                photo.name, f"a photo of {width} x {height} is over the {_MOST_PIXELS:,} pixels to tile"
            )
        if (count := _count(width, tile, overlap) * _count(height, tile, overlap)) > _MOST_TILES:
            raise BadValueError(photo.name, f"{count:,} tiles are over the limit of {_MOST_TILES:,}: use larger ones")
        source, (columns, rows) = photo.source, (_starts(side, tile, overlap) for side in photo.size)
        self._sends_file = (
            isinstance(source, bytes) and len(source) <= limits.photo_bytes and width * height <= limits.photo_pixels
        )
        self.views = [View(0, 0, width, height) if self._sends_file else _whole_within(limits, width, height)]
        self.views += [View(x, y, min(x + tile, width), min(y + tile, height)) for y in rows for x in columns]
        self._pixels = source if isinstance(source, np.ndarray) else photo.decode()

    def encode(self, view: View) -> bytes:
        if view is self.views[0] and self._sends_file:
            return self._photo.encode(self._limits)
        return encode_pixels(self._crop(*view[:4]) if view.factor == 1 else self._reduced(view), self._limits)

    def _crop(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        if isinstance(self._pixels, np.ndarray):
            return Image.fromarray(self._pixels[top:bottom, left:right])
        return self._pixels.crop((left, top, right, bottom))

    def _reduced(self, whole: View) -> Image.Image:
        """In bands, so that an array is never copied whole."""
        reduced, factor = Image.new("RGB", whole.size), whole.factor
        step = factor * max(_BAND_PIXELS // (whole.right * factor), 1)
        for top in range(0, whole.bottom, step):
            band = self._crop(0, top, whole.right, min(top + step, whole.bottom))
            reduced.paste(band.reduce(factor), (0, top // factor))
        return reduced


def _count(side: int, tile: int, overlap: float) -> int:
    """The fewest tiles that cover a side with that overlap."""
    return 1 + math.ceil(max(side - tile, 0) / max(tile - round(tile * overlap), 1))


def _starts(side: int, tile: int, overlap: float) -> list[int]:
    """Spread evenly, from edge to edge."""
    return np.linspace(0, max(side - tile, 0), _count(side, tile, overlap)).round().astype(int).tolist()


def _whole_within(limits: PhotoLimits, width: int, height: int) -> View:
    for factor in itertools.count(1):
        view = View(0, 0, width, height, factor)
        if math.prod(view.size) == 1 or (
            fits_uncompressed(view.size, limits) and math.prod(view.size) <= limits.photo_pixels
        ):
            break
    return view
