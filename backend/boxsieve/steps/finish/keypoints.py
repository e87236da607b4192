"""Kept detections' keypoints, as x, y and confidence in the photo's pixels."""

from typing import Literal

import numpy as np

from boxsieve.steps.finish.base import SIZE, TRANSFORM, Arrays, FinishingStep
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Resources

POINTS, INDICES, KEYPOINTS = "keypoints", "detection_indices", "detection_keypoints"


class KeypointsStep(FinishingStep):
    """`keypoints` has a row for each detection, or with `detection_indices` for each candidate."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        super().__init__(config, resources, [POINTS])
        self._values = config.parameter("values_per_point", Literal[2, 3])
        self._clips = config.parameter("clip", bool, False)

    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        points = outputs[KEYPOINTS][:count]
        rows = tensors[POINTS][tensors[INDICES][:count] if INDICES in tensors else slice(count)]
        points[..., 2] = 1
        points[..., : self._values] = rows.reshape(*points.shape[:2], self._values)
        places = points[..., :2]
        if TRANSFORM in tensors:
            places *= tensors[TRANSFORM][:2]
            places += tensors[TRANSFORM][2:]
        if self._clips and SIZE in tensors:
            np.clip(places, 0, tensors[SIZE][::-1], out=places)
