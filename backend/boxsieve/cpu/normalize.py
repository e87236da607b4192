"""A canvas's pixels as a network's values, in one pass. `cuda/kernels/normalize.cu` does the same."""

from collections.abc import Callable

import numba
import numpy as np

from boxsieve.cpu.compiler import cached_on_disk

_PADDING = 256  # its place in a channel's table


def compile_normalize(dtype: np.dtype, channels_last: bool) -> Callable[..., None]:
    """Values are only moved, so `dtype` is the unsigned type of their size."""

    def normalize(
        rgb: np.ndarray, table: np.ndarray, left: int, top: int, width: int, height: int, bgr: bool, image: np.ndarray
    ) -> None:
        for y in range(rgb.shape[0]):
            start, stop = (left, left + width) if top <= y < top + height else (0, 0)
            for channel in range(3):
                values, row = table[channel], image[y, :, channel] if channels_last else image[channel, y]
                source, target = rgb[y, start:stop, 2 - channel if bgr else channel], row[start:stop]
                row[:start] = values[_PADDING]
                row[stop:] = values[_PADDING]
                for x in range(len(source)):
                    target[x] = values[source[x]]

    value, size = numba.from_dtype(dtype), numba.int64
    pixels = numba.types.Array(numba.uint8, 3, "C", readonly=True)
    signature = numba.void(pixels, value[:, ::1], size, size, size, size, numba.boolean, value[:, :, ::1])
    return cached_on_disk(normalize, signature)
