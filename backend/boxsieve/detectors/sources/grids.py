"""The cells of a dense head's feature maps, in the order of its rows."""

import math
from collections.abc import Sequence

import numpy as np

STRIDES = ((8, 16, 32), (8, 16, 32, 64))


def level_cells(height: int, width: int, stride: int) -> np.ndarray:
    """Return each cell's column, row and stride, row by row."""
    rows, columns = np.indices((math.ceil(height / stride), math.ceil(width / stride))).reshape(2, -1)
    return np.column_stack([columns, rows, np.full_like(rows, stride)])


def cells(height: int, width: int, strides: Sequence[int]) -> np.ndarray:
    return np.vstack([level_cells(height, width, stride) for stride in strides])


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, and 0 where either is constant."""
    first, second = (each.astype(np.float64) - each.mean(dtype=np.float64) for each in (first, second))
    spread = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(np.dot(first, second)) / spread if spread else 0.0
