"""Which cells of the prototypes each column and row of a photo reads, and with which weights.

Ultralytics enlarges a mask's logits until the photo's border falls between cells, crops them there, and scales that to
the photo. Both steps are bilinear, so a pixel reads at most three neighbouring cells along each axis.
"""

import functools
import math

import numpy as np

STRIDE = 4  # the most that logits are enlarged
# `until` is the next pixel that has another `first` cell. `cuda/kernels/mask_edges.cu` has the same record.
TAPS = np.dtype([("first", "i4"), ("until", "i4"), ("weights", "f4", 3)])

Point = tuple[float, float]  # x and y


@functools.lru_cache(maxsize=8)
def photo_taps(size: tuple[int, int], start: Point, length: Point, cells: tuple[int, int]) -> list[np.ndarray]:
    """Return the columns' taps and the rows'. `start` and `length` place the photo, in fractions of the canvas."""
    windows = []
    for first, extent, whole in zip(start, length, (STRIDE * count for count in cells), strict=True):
        low = min(max(round(first * whole), 0), whole - 1)
        windows.append((low, min(max(round(extent * whole), 1), whole - low)))
    step = math.gcd(STRIDE, *windows[0], *windows[1])
    return [
        _axis_taps(pixels, low // step, extent // step, STRIDE // step, count)
        for pixels, (low, extent), count in zip(size, windows, cells, strict=True)
    ]


def _axis_taps(pixels: int, start: int, length: int, factor: int, cells: int) -> np.ndarray:
    """The photo's `pixels` cover `length` from `start`, of `cells` that are enlarged by `factor`."""
    places, taps = np.arange(pixels), np.zeros(pixels, TAPS)
    enlarged = _neighbours(places, length / pixels, length)
    reads = [(cell, a * b) for index, a in enlarged for cell, b in _neighbours(start + index, 1 / factor, cells)]
    taps["first"] = first = reads[0][0]
    taps["until"] = np.searchsorted(first, first, "right")
    for cell, weight in reads:
        taps["weights"][places, cell - first] += weight
    return taps


def _neighbours(targets: np.ndarray, scale: float, sources: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the two sources of each target with their weights, as torch's `align_corners=False` has them."""
    places = np.maximum((targets + 0.5) * scale - 0.5, 0)
    below = places.astype(np.int64)
    return [(below, 1 - (places - below)), (np.minimum(below + 1, sources - 1), places - below)]
