"""Cutting a photo into overlapping tiles."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from boxsieve.client.inputs import Photo, Pixels, encode_pixels, fits_uncompressed, reduced_size
from boxsieve.core.errors import BadValueError
from boxsieve.photos.limits import PhotoLimits

_MOST_TILES = 20_000
_MOST_PIXELS = 1_000_000_000  # no server sees the whole of such a photo, so its limit cannot guard the client
_WHOLE_PIXELS = 9_000_000  # of the whole photo as it is sent, which is still far more than any canvas


class Crop(NamedTuple):
    """The part of a photo that one request shows, in the photo's pixels."""

    left: int
    top: int
    right: int
    bottom: int
    factor: int = 1  # the side of the square of pixels that becomes one

    @property
    def size(self) -> tuple[int, int]:
        """As it is sent."""
        return reduced_size((self.right - self.left, self.bottom - self.top), self.factor)


def plan_views(photo: Photo, tile: int, overlap: float, limits: PhotoLimits) -> list[Crop]:
    """Return the whole photo, and then its tiles."""
    width, height = photo.size
    if width * height > _MOST_PIXELS:
        raise BadValueError(photo.name, f"{width} x {height} pixels are over the limit of {_MOST_PIXELS:,} for tiles")
    if (count := _count(width, tile, overlap) * _count(height, tile, overlap)) > _MOST_TILES:
        raise BadValueError(photo.name, f"{count:,} tiles are over the limit of {_MOST_TILES:,}: use larger ones")
    limits.check_pixels(f"{photo.name}: a tile", min(tile, width), min(tile, height))
    columns, rows = (_starts(side, tile, overlap) for side in photo.size)
    tiles = [Crop(x, y, min(x + tile, width), min(y + tile, height)) for y in rows for x in columns]
    return [Crop(0, 0, width, height, _least_factor(photo.size, limits)), *tiles]


def encode_view(pixels: Pixels, view: Crop, limits: PhotoLimits) -> bytes:
    is_whole = view[:4] == (0, 0, *pixels.size)
    return encode_pixels(pixels.whole(view.factor) if is_whole else pixels.crop(*view[:4]), limits)


def _count(side: int, tile: int, overlap: float) -> int:
    """The fewest tiles that cover a side with that overlap."""
    return 1 + math.ceil(max(side - tile, 0) / max(tile - round(tile * overlap), 1))


def _starts(side: int, tile: int, overlap: float) -> list[int]:
    """Spread evenly, from edge to edge."""
    return np.linspace(0, max(side - tile, 0), _count(side, tile, overlap)).round().astype(int).tolist()


def _least_factor(size: tuple[int, int], limits: PhotoLimits) -> int:
    for factor in itertools.count(1):
        reduced = reduced_size(size, factor)
        is_few = math.prod(reduced) <= min(_WHOLE_PIXELS, limits.photo_pixels)
        if reduced == (1, 1) or (is_few and fits_uncompressed(reduced, limits)):
            break
    return factor
