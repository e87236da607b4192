"""Scaling a decoded photo with the library that its detector was tested with.

Each takes RGB or opaque RGBA, and gives [height,width,4] uint8 as Pillow holds it:
red, green, blue and a spare byte.
"""

import contextlib
from collections.abc import Callable

import numpy as np
from PIL import Image

from boxsieve.core.errors import import_extra


class PillowScaler:
    def scale(self, photo: Image.Image, width: int, height: int) -> np.ndarray:
        if photo.mode == "RGBA":  # Pillow would copy it, to multiply by its alpha
            with contextlib.suppress(ValueError):  # unless it is in one piece
                photo = Image.fromarrow(photo, "RGB", photo.size)
        scaled = photo.resize((width, height), Image.Resampling.BILINEAR)
        return np.frombuffer(_copied(scaled), np.uint8).reshape(height, width, 4)


class OpenCvScaler:
    """Reads Pillow's memory in place, through Arrow: copying a photo out takes twice as long as scaling it."""

    def __init__(self, interpolation: str) -> None:
        self._cv2, self._arrow = import_extra("cv2", "server"), import_extra("nanoarrow", "server")
        self._interpolation = getattr(self._cv2, interpolation)

    def scale(self, photo: Image.Image, width: int, height: int) -> np.ndarray:
        try:
            memory = self._arrow.c_array(photo).child(0).view().buffer(1)
        except ValueError:  # Arrow needs it in one piece, as `backend/model.py` asks Pillow to keep a served photo
            memory = _copied(photo)
        pixels = np.frombuffer(memory, np.uint8).reshape(photo.height, photo.width, 4)
        if photo.size == (width, height):
            return pixels
        return self._cv2.resize(pixels, (width, height), interpolation=self._interpolation)


def _copied(photo: Image.Image) -> bytes:
    return photo.tobytes("raw", photo.mode.ljust(4, "X"))


SCALERS: dict[str, Callable[[], PillowScaler | OpenCvScaler]] = {
    "pillow": PillowScaler,
    "opencv": lambda: OpenCvScaler("INTER_LINEAR"),
    "cubic": lambda: OpenCvScaler("INTER_CUBIC"),
}
