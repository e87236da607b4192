"""Scaling a decoded photo with the library that its detector was tested with."""

import numpy as np
from PIL import Image

from boxsieve.core.errors import import_extra


class PillowScaler:
    def scale(self, photo: Image.Image, target: np.ndarray) -> None:
        """Fill `target` [H,W,3] from an RGB photo."""
        height, width, _ = target.shape
        target[:] = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))


class OpenCvScaler:
    """Reads Pillow's memory in place, through Arrow: copying a photo out takes twice as long as scaling it."""

    def __init__(self) -> None:
        self._cv2, self._arrow = import_extra("cv2", "server"), import_extra("nanoarrow", "server")
        Image.core.set_use_block_allocator(1)  # Arrow needs a photo in one piece

    def scale(self, photo: Image.Image, target: np.ndarray) -> None:
        cv2, memory = self._cv2, self._arrow.c_array(photo).child(0).view().buffer(1)
        pixels = np.frombuffer(memory, np.uint8).reshape(photo.height, photo.width, 4)  # RGB has a spare byte
        if pixels.shape[:2] != target.shape[:2]:
            pixels = cv2.resize(pixels, target.shape[1::-1], interpolation=cv2.INTER_LINEAR)
        cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB, dst=target)


SCALERS: dict[str, type[PillowScaler | OpenCvScaler]] = {"pillow": PillowScaler, "opencv": OpenCvScaler}
