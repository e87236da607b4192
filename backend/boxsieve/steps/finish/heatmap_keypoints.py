"""Keypoint R-CNN's keypoints: the peak of each heatmap, once it is scaled bicubically to its box's pixels."""

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.steps.finish.base import TRANSFORM, Arrays, FinishingStep, Patterns
from boxsieve.steps.finish.keypoints import KEYPOINTS
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Resources

HEATMAPS, ROIS, PEAKS = "heatmaps", "rois", "detection_keypoint_scores"
_CUBIC = -0.75  # torch's and OpenCV's
_OVERSHOOT = 0.19  # of a row's range: a pixel's negative weights add up to at most 3/16
_LONGEST_SIDE = 8192


class HeatmapKeypointsStep(FinishingStep):
    """`heatmaps` [M,P,H,W] span `rois` [M,4], which are on the canvas. As in torchvision, every confidence is 1."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        inputs: Patterns = {HEATMAPS: ("M", "P", "H", "W"), ROIS: ("M", 4)}
        super().__init__(config, resources, inputs, {KEYPOINTS: ("M", "P", 3), PEAKS: ("M", "P")})

    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        corners = tensors[ROIS][:count, :2]
        sizes = np.maximum(tensors[ROIS][:count, 2:] - corners, 1)
        if not (sizes <= _LONGEST_SIDE).all():
            raise BadValueError(ROIS, f"expected sides of at most {_LONGEST_SIDE:,}, got {sizes.max()}")
        scale, offset = np.split(tensors.get(TRANSFORM, np.array([1, 1, 0, 0], np.float32)), 2)
        for row, (corner, size) in enumerate(zip(corners, sizes, strict=True)):
            pixels = np.ceil(size)
            peaks = find_peaks(tensors[HEATMAPS][row], *map(int, pixels))
            if KEYPOINTS in outputs:
                outputs[KEYPOINTS][row, :, :2] = ((peaks[:, :2] + 0.5) * (size / pixels) + corner) * scale + offset
                outputs[KEYPOINTS][row, :, 2] = 1
            if PEAKS in outputs:
                outputs[PEAKS][row] = peaks[:, 2]


def find_peaks(heatmaps: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the column, the row and the value of each map's first maximum, at this size."""
    across = _bicubic_weights(width, heatmaps.shape[2]).T
    down = _bicubic_weights(height, heatmaps.shape[1])
    peaks = np.empty((len(heatmaps), 3), np.float32)
    for peak, heatmap in zip(peaks, heatmaps, strict=True):
        tall = down @ heatmap
        highest = tall.max(1)
        bounds = highest + _OVERSHOOT * (highest - tall.min(1))
        # Only rows that may beat the most promising one are scaled across.
        may_win = bounds >= (tall[highest.argmax()] @ across).max()
        may_win[highest.argmax()] = True
        (rows,) = np.nonzero(may_win)
        values = tall[rows] @ across
        row, column = divmod(int(values.argmax()), width)
        peak[:] = column, rows[row], values[row, column]
    return peaks


def _bicubic_weights(pixels: int, cells: int) -> np.ndarray:
    """[pixels,cells], as torch's `align_corners=False` has them. A cell beyond the border repeats the last one."""
    places = (np.arange(pixels) + 0.5) * (cells / pixels) - 0.5
    weights = np.zeros((pixels, cells), np.float32)
    for step in range(-1, 3):
        cell = np.floor(places).astype(np.int64) + step
        d = np.abs(places - cell)
        near, far = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, _CUBIC * (((d - 5) * d + 8) * d - 4)
        weights[np.arange(pixels), cell.clip(0, cells - 1)] += np.where(d <= 1, near, far)
    return weights
