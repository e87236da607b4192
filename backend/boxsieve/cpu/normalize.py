"""A scaled photo's pixels as a canvas of a network's values, in one pass. `cuda/kernels/normalize.cu` does the same."""

from collections.abc import Callable

import numba
import numpy as np

from boxsieve.cpu.compiler import cached_on_disk

_PADDING = 256  # its place in a channel's table


class CpuNormalizer:
    """Gives the values of `table` [3,257]. Computing them takes half the time of looking them up, where it is exact."""

    def __init__(self, table: np.ndarray, lines: np.ndarray, channels_last: bool, bgr: bool) -> None:
        """`lines` [3,2] holds each channel's slope and offset in float64."""
        on_lines = (np.arange(_PADDING) * lines[:, :1] + lines[:, 1:]).astype(np.float32)
        computes = on_lines.tobytes() == table[:, :_PADDING].tobytes()
        self._table = table if computes else table.view(f"u{table.itemsize}")  # Numba has no float16
        self._lines, self._bgr = lines, bgr
        self._kernel = _compile(self._table.dtype, channels_last, computes)

    def paint(self, pixels: np.ndarray, left: int, top: int, image: np.ndarray) -> None:
        words = pixels.view(np.uint32).reshape(pixels.shape[:2])
        self._kernel(words, self._table, self._lines, left, top, self._bgr, image.view(self._table.dtype))


def _compile(dtype: np.dtype, channels_last: bool, computes: bool) -> Callable[..., None]:
    def normalize(
        pixels: np.ndarray, table: np.ndarray, lines: np.ndarray, left: int, top: int, bgr: bool, image: np.ndarray
    ) -> None:
        height, width = pixels.shape
        for outer, inner in np.ndindex((image.shape[0], 3) if channels_last else image.shape[:2]):  # in memory order
            y, channel = (outer, inner) if channels_last else (inner, outer)
            values, row = table[channel], image[y, :, channel] if channels_last else image[channel, y]
            if not top <= y < top + height:
                row[:] = values[_PADDING]
                continue
            source, target, shift = pixels[y - top], row[left:], np.uint32(8 * (2 - channel if bgr else channel))
            slope, offset = lines[channel, 0], lines[channel, 1]
            row[:left] = values[_PADDING]
            for x in range(width):
                level = np.int32((source[x] >> shift) & 255)  # Numba would widen it, and halve the lanes
                if computes:
                    target[x] = level * slope + offset
                else:
                    target[x] = values[level]
            target[width:] = values[_PADDING]

    value, size = numba.from_dtype(dtype), numba.int64
    pixels = numba.types.Array(numba.uint32, 2, "C", readonly=True, aligned=False)  # Triton packs tensors unaligned
    signature = numba.void(pixels, value[:, ::1], numba.float64[:, ::1], size, size, numba.boolean, value[:, :, ::1])
    return cached_on_disk(normalize, signature)
