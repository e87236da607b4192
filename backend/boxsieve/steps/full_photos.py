"""Decoded photos at their full size, as the tensors that take them from preprocessing to the attached networks."""

import threading
from collections.abc import Sequence

import numpy as np

from boxsieve.core.errors import BadValueError, ConfigError
from boxsieve.steps.encoded_photos import HUGE_PIXELS
from boxsieve.steps.model_config import ModelConfig, TensorConfig

FULL_PIXELS, FULL_SIZE = "full_pixels", "full_size"
FULL_PHOTO_TENSORS = {
    FULL_PIXELS: TensorConfig("TYPE_UINT8", (-1,)),  # [height,width,4], flat, so that only lengths need padding
    FULL_SIZE: TensorConfig("TYPE_INT32", (2,)),  # height and width, or zeros for a photo that was not kept
}
# Between an ensemble's steps the pixels wait in queues, whose bound is for encoded photos of up to these 64 MiB.
_QUEUED_PIXELS = 2**24


def most_kept_pixels(config: ModelConfig) -> int:
    """A larger photo is decoded again for its crops, which costs time where keeping it would cost too much memory."""
    if FULL_PIXELS not in config.outputs:
        return 0
    most = config.parameter("kept_pixels", int, HUGE_PIXELS if config.fused_in else _QUEUED_PIXELS)
    if most < 0:
        raise ConfigError(f"parameter 'kept_pixels': expected 0 or more, got {most}")
    return most


class KeptPhotos:
    """The room that one batch has for them: that of a queued photo for each place, or else of one photo."""

    def __init__(self, most_of_a_photo: int, max_batch_size: int) -> None:
        self._most, self._room = most_of_a_photo, max(most_of_a_photo, max_batch_size * _QUEUED_PIXELS)
        self._lock = threading.Lock()

    def admit(self, pixels: int) -> bool:
        with self._lock:
            if fits := pixels <= min(self._most, self._room):
                self._room -= pixels
        return fits


def full_photo_tensors(photos: Sequence[np.ndarray | None]) -> dict[str, np.ndarray]:
    sizes = np.array([(0, 0) if each is None else each.shape[:2] for each in photos], np.int32)
    if len(photos) == 1 and photos[0] is not None:
        return {FULL_PIXELS: photos[0].reshape(1, -1), FULL_SIZE: sizes}
    rows = np.zeros((len(photos), max(1 if each is None else each.size for each in photos)), np.uint8)
    for row, pixels in zip(rows, photos, strict=True):
        if pixels is not None:
            row[: pixels.size] = pixels.ravel()
    return {FULL_PIXELS: rows, FULL_SIZE: sizes}


def kept_photo(row: np.ndarray, size: np.ndarray) -> np.ndarray | None:
    height, width = size.tolist()
    if min(height, width) < 0 or height * width * 4 > len(row):
        raise BadValueError(FULL_SIZE, f"expected a size within {FULL_PIXELS}' {len(row):,} bytes, got {size.tolist()}")
    return row[: height * width * 4].reshape(height, width, 4) if height * width else None
