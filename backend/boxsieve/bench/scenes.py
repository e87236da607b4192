"""Ways to lay out boxes that no one grid suits. Each gives rows of (cx, cy, w, h, score)."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

_FAR = 1e6
_FIXED_SIDE = 4000


def _even(rng: Generator, count: int) -> np.ndarray:
    """The field grows with the count. About half of the boxes survive an IoU of 0.5."""
    return np.c_[rng.uniform(0, 5 * count**0.5, (count, 2)), rng.uniform(10, 30, (count, 2)), rng.random(count)]


def _clusters(rng: Generator, count: int, clusters: int) -> np.ndarray:
    rows, corners = _even(rng, count), rng.uniform(-_FAR, _FAR, (clusters, 2))
    rows[:, :2] = rows[:, :2] / clusters**0.5 + corners[rng.integers(0, clusters, count)]
    return rows


def _outliers(rng: Generator, count: int) -> np.ndarray:
    rows = _even(rng, count)
    rows[::20, :2] *= 1000
    return rows


def _mixed_sizes(rng: Generator, count: int, size_factors: int = 1) -> np.ndarray:
    """From 1 to 1,000 pixels, on a field that does not grow. With two factors, widths and heights are unrelated."""
    sizes = 1000 ** rng.random((count, size_factors)) * rng.uniform(0.7, 1.4, (count, 2))
    return np.c_[rng.uniform(0, _FIXED_SIDE, (count, 2)), sizes, rng.random(count)]


def _by_size(rng: Generator, count: int, sign: int) -> np.ndarray:
    rows = _mixed_sizes(rng, count)
    rows[:, 4] = 0.5 + sign * np.log(rows[:, 2]) / 20
    return rows


def _few_huge(rng: Generator, count: int) -> np.ndarray:
    rows = _even(rng, count) * [6, 6, 1, 1, 1]
    rows[::50, 2:4] *= 50
    return rows


def _long_and_thin(rng: Generator, count: int) -> np.ndarray:
    """Half lie and half stand."""
    rows = _even(rng, count) * [6, 6, 1, 1, 1]
    rows[:, 2:4] *= np.where(rng.random((count, 1)) < 0.5, [20, 0.25], [0.25, 20])
    return rows


def _some_empty(rng: Generator, count: int) -> np.ndarray:
    rows = _even(rng, count)
    rows[::5, 2] = 0
    return rows


SCENES: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "one cluster": _even,
    "two clusters": partial(_clusters, clusters=2),
    "100 clusters": partial(_clusters, clusters=100),
    "far outliers": _outliers,
    "mixed sizes": _mixed_sizes,
    "mixed sizes and shapes": partial(_mixed_sizes, size_factors=2),
    "large ones first": partial(_by_size, sign=1),
    "small ones first": partial(_by_size, sign=-1),
    "a few huge": _few_huge,
    "long and thin": _long_and_thin,
    "some empty": _some_empty,
}
