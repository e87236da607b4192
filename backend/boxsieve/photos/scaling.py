"""Scaling a decoded photo with the library that its detector was tested with.

Each takes RGB or opaque RGBA, and gives [height,width,4] uint8 as Pillow holds it:
red, green, blue and a spare byte. `scale_part` takes such pixels, or a view of some, and its result is in C order.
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

    def scale_part(self, pixels: np.ndarray, width: int, height: int) -> np.ndarray:
        size = pixels.shape[1], pixels.shape[0]
        part = Image.frombuffer("RGBX", size, np.ascontiguousarray(pixels), "raw", "RGBX", 0, 1)
        return self.scale(part, width, height)


class OpenCvScaler:
    def __init__(self, interpolation: str) -> None:
        self._cv2 = import_extra("cv2", "server")
        import_extra("nanoarrow", "server")  # so that its absence fails the load, and not each request
        self._interpolation = getattr(self._cv2, interpolation)

    def scale(self, photo: Image.Image, width: int, height: int) -> np.ndarray:
        return self.scale_part(pixels_of(photo), width, height)

    def scale_part(self, pixels: np.ndarray, width: int, height: int) -> np.ndarray:
        if pixels.shape[:2] == (height, width):
            return np.ascontiguousarray(pixels)
        return self._cv2.resize(pixels, (width, height), interpolation=self._interpolation)


def pixels_of(photo: Image.Image) -> np.ndarray:
    """Read Pillow's memory in place, through Arrow: copying a photo out takes twice as long as scaling it."""
    try:
        memory = import_extra("nanoarrow", "server").c_array(photo).child(0).view().buffer(1)
    except ValueError:  # Arrow needs it in one piece, as `backend/model.py` asks Pillow to keep a served photo
        memory = _copied(photo)
    return np.frombuffer(memory, np.uint8).reshape(photo.height, photo.width, 4)


def _copied(photo: Image.Image) -> bytes:
    return photo.tobytes("raw", photo.mode.ljust(4, "X"))


SCALERS: dict[str, Callable[[], PillowScaler | OpenCvScaler]] = {
    "pillow": PillowScaler,
    "opencv": lambda: OpenCvScaler("INTER_LINEAR"),
    "cubic": lambda: OpenCvScaler("INTER_CUBIC"),
}
