"""Mask R-CNN's masks, as torchvision pastes them into their boxes, without ever existing as pixels.

A mask gets a border of zeros and is scaled bilinearly. So down a column it is linear between two cells, and the place
where it crosses one half is the root of a line.
"""

from collections.abc import Iterator

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.photos.run_lengths import encode_edges
from boxsieve.steps.finish.base import BOXES, SIZE, Arrays, FinishingStep, expect_type
from boxsieve.steps.finish.masks import MASKS, photo_size
from boxsieve.steps.limits import MaskLimits, read_limits
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Resources

BOX_MASKS = "box_masks"
_THRESHOLD = 0.5
_COLUMNS_AT_ONCE = 4096


class PastedMasksStep(FinishingStep):
    """`box_masks` [M,H,W] are probabilities that span `detection_boxes`, which are in the photo's pixels."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        super().__init__(config, resources, {BOXES: ("M", 4), BOX_MASKS: ("M", "H", "W"), SIZE: (2,)}, {MASKS: ("M",)})
        expect_type("output", MASKS, config.outputs, "TYPE_STRING")
        self._limits = read_limits(config, MaskLimits)

    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        if SIZE not in tensors:
            raise BadValueError(SIZE, "expected this input, since masks have a photo's size")
        (height, width), boxes, total = photo_size(tensors[SIZE]), tensors[BOXES][:count], 0
        if not (np.abs(boxes) <= 2 * max(height, width)).all():
            raise BadValueError(BOXES, f"expected corners in the photo of {width} x {height}")
        for row, box in enumerate(boxes):
            parts = [np.empty(0, np.int64)]
            for part in pasted_edges(tensors[BOX_MASKS][row], box, height, width):
                self._limits.check_runs(total := total + len(part))
                parts.append(part)
            outputs[MASKS][row] = encode_edges(np.concatenate(parts), height * width)


def pasted_edges(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> Iterator[np.ndarray]:
    """Yield the ascending edges of some columns at a time."""
    cells = np.pad(np.nan_to_num(mask.astype(float)), 1)
    # The box grows as the border did. Its float32 steps are torchvision's, because the corners are then truncated.
    growth = np.float32(np.divide(cells.shape, mask.shape)[::-1])
    centre, half = (box[2:] + box[:2]) * 0.5, (box[2:] - box[:2]) * 0.5 * growth
    (left, top), (right, bottom) = (centre - half).astype(np.int64), (centre + half).astype(np.int64) + 1
    if right <= left or bottom <= top:
        return
    end = min(right, width)
    for start in range(max(left, 0), end, _COLUMNS_AT_ONCE):
        xs = np.arange(start, min(start + _COLUMNS_AT_ONCE, end))
        places = np.clip((xs - left + 0.5) * (cells.shape[1] / (right - left)) - 0.5, 0, cells.shape[1] - 1)
        before = np.minimum(places.astype(np.int64), cells.shape[1] - 2)
        weights = (places - before)[:, None]
        profiles = cells.T[before] * (1 - weights) + cells.T[before + 1] * weights - _THRESHOLD

        columns, upper = np.nonzero(np.diff(profiles > 0))
        above, below = profiles[columns, upper], profiles[columns, upper + 1]
        roots = (upper + above / (above - below) + 0.5) * ((bottom - top) / len(cells)) - 0.5
        ys = top + np.where(below > 0, np.floor(roots) + 1, np.ceil(roots)).astype(np.int64)  # a root itself is outside
        edges, times = np.unique(xs[columns] * height + np.clip(ys, 0, height), return_counts=True)
        yield edges[times % 2 == 1]
