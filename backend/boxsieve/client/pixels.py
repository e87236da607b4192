"""A decoded photo that is held once, and turned and converted only piece by piece."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from boxsieve.photos.formats.orientation import QUARTER_TURNS, UPRIGHT
from boxsieve.photos.reading import as_shown

# The orientations in which an axis of the upright photo runs against the stored one that it lies along.
_X_REVERSED, _Y_REVERSED = (2, 3, 6, 7), (3, 4, 7, 8)
_BAND_PIXELS = 4_000_000


class Pixels(NamedTuple):
    """Every method returns a new image, upright and in RGB."""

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


def reduced_size(size: tuple[int, int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)
