"""Samples of more than 8 bits, as a picture of 8."""

import numpy as np
from PIL import Image


def top_bits(samples: np.ndarray, bits: int) -> np.ndarray:
    """Return the highest 8 of each sample's `bits`."""
    return np.right_shift(samples, bits - 8, out=np.empty(samples.shape, np.uint8), casting="unsafe")


def as_picture(samples: np.ndarray, mode: str) -> Image.Image:
    """`samples` is [height,width,channels] uint8."""
    height, width, _ = samples.shape
    return Image.frombytes(mode, (width, height), np.ascontiguousarray(samples).data)
