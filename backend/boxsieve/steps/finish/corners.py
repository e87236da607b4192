"""Oriented boxes as their four corners, and the upright boxes around those."""

import numpy as np

from boxsieve.core.errors import ConfigError
from boxsieve.steps.finish.base import BOXES, FLOATS, TRANSFORM, Arrays, FinishingStep, expect_positive, expect_type
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Resources

CORNERS = "detection_corners"
# Of the width and the height, in Ultralytics' order.
_HALF_SIDES = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32) / 2


class CornersStep(FinishingStep):
    """It takes centres, sizes and clockwise radians, which NMS has already brought to the photo. Nothing is clipped."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        super().__init__(config, resources, {BOXES: ("M", 5)}, {BOXES: ("M", 4), CORNERS: ("M", 4, 2)})
        for name in (BOXES, CORNERS):
            expect_type("output", name, config.outputs, *FLOATS)
        if -1 in config.outputs[BOXES].dims[1:]:  # it would take the input's 5
            raise ConfigError(f"output '{BOXES}': expected 4 numbers for each detection, got any number")
        self._unit = config.parameter("box_unit", float, 1.0)  # in the canvas's pixels; NMS took it to be 1
        expect_positive("box_unit", self._unit)

    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        centres, sizes, angles = np.split(tensors[BOXES][:count, None], [2, 4], axis=2)
        if self._unit != 1:
            offset = tensors[TRANSFORM][2:] if TRANSFORM in tensors else 0
            centres, sizes = (centres - offset) * self._unit + offset, sizes * self._unit
        along, across = np.split(sizes * _HALF_SIDES, 2, axis=2)
        cosine, sine = np.cos(angles), np.sin(angles)
        corners = centres + np.concatenate([along * cosine - across * sine, along * sine + across * cosine], axis=2)
        outputs[CORNERS][:count] = corners
        outputs[BOXES][:count] = np.concatenate([corners.min(1), corners.max(1)], axis=1)
