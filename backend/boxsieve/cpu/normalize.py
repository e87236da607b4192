"""A scaled photo's pixels as a canvas of a network's values, in one pass. `cuda/kernels/normalize.cu` does the same."""

from collections.abc import Callable

import numba
import numpy as np

from boxsieve.cpu.compiler import cached_on_disk

_PADDING = 256  # its place in a channel's table


def compile_normalize(dtype: np.dtype, channels_last: bool) -> Callable[..., None]:
    """Values are only moved, so `dtype` is the unsigned type of their size."""

    def normalize(pixels: np.ndarray, table: np.ndarray, left: int, top: int, bgr: bool, image: np.ndarray) -> None:
        height, width, _ = pixels.shape
        for y in range(image.shape[0 if channels_last else 1]):
            for channel in range(3):
                values, row = table[channel], image[y, :, channel] if channels_last else image[channel, y]
                if not top <= y < top + height:
                    row[:] = values[_PADDING]
                    continue
                source, target = pixels[y - top, :, 2 - channel if bgr else channel], row[left:]
                row[:left] = values[_PADDING]
                for x in range(width):
                    target[x] = values[source[x]]
                target[width:] = values[_PADDING]

    value, size = numba.from_dtype(dtype), numba.int64
    pixels = numba.types.Array(numba.uint8, 3, "C", readonly=True)
    signature = numba.void(pixels, value[:, ::1], size, size, numba.boolean, value[:, :, ::1])
    return cached_on_disk(normalize, signature)
