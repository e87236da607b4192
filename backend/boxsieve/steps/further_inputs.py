"""What toolkits' graphs take beside the image, by its name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from boxsieve.steps.canvas import Canvas, CanvasPlacement


class _Frame(NamedTuple):
    """Sizes are width and height."""

    photo: tuple[int, int]
    placement: CanvasPlacement
    tensor: tuple[int, int]


class FurtherInput(NamedTuple):
    value: Callable[[_Frame, Sequence[int]], np.ndarray]  # for one photo, given the input's dims
    is_map: bool = False  # [H,W], and not two numbers
    tells_photo_size: bool = False  # so a graph that reads it gives boxes in the photo's pixels

    @property
    def form(self) -> str:
        return "[N,H,W]" if self.is_map else "[N,2]"

    def takes(self, dims: Sequence[int]) -> bool:
        return len(dims) == 2 if self.is_map else tuple(dims) == (2,)


def _scaled_size(frame: _Frame, _: Sequence[int]) -> np.ndarray:
    return np.array([frame.placement.height, frame.placement.width])


def _scale_factor(frame: _Frame, dims: Sequence[int]) -> np.ndarray:
    return _scaled_size(frame, dims) / frame.photo[::-1]


def _target_size(frame: _Frame, _: Sequence[int]) -> np.ndarray:
    """Width first. It multiplies fractions of the tensor, so it covers any padding too."""
    return np.rint(np.multiply(frame.photo, frame.tensor) / frame.placement[2:])


def _pixel_mask(frame: _Frame, dims: Sequence[int]) -> np.ndarray:
    """Optimum fixes DETR's mask at 64 x 64 for every image, so it may have a size of its own."""
    left, top, width, height = frame.placement
    rows, columns = (
        np.arange(side) if size == -1 else np.arange(size) * side // size
        for size, side in zip(dims, frame.tensor[::-1], strict=True)
    )
    return np.outer((top <= rows) & (rows < top + height), (left <= columns) & (columns < left + width))


FURTHER_INPUTS = {
    "im_shape": FurtherInput(_scaled_size),
    "scale_factor": FurtherInput(_scale_factor, tells_photo_size=True),
    "orig_target_sizes": FurtherInput(_target_size, tells_photo_size=True),
    "pixel_mask": FurtherInput(_pixel_mask, is_map=True),
}


def further_input(
    name: str, dtype: np.dtype, dims: Sequence[int], canvas: Canvas, photos: Sequence[tuple[int, int]]
) -> np.ndarray:
    """`photos` holds the width and height of each."""
    placements = [canvas.place(*size) for size in photos]
    tensor, value = canvas.size_around(placements), FURTHER_INPUTS[name].value
    return np.array([value(_Frame(*each, tensor), dims) for each in zip(photos, placements, strict=True)], dtype)
