"""Kept detections' keypoints, as x, y and confidence in the photo's pixels."""

from typing import Literal

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.steps.finish.base import FLOATS, SIZE, TRANSFORM, Arrays, FinishingStep, Patterns, expect_type
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Resources
from boxsieve.steps.tensors import INT32

POINTS, INDICES, KEYPOINTS = "keypoints", "detection_indices", "detection_keypoints"


class KeypointsStep(FinishingStep):
    """`keypoints` has a row for each detection, or with `detection_indices` for each candidate."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._values = config.parameter("values_per_point", Literal[2, 3])
        expect_type("output", KEYPOINTS, config.outputs, *FLOATS)
        dims = config.outputs[KEYPOINTS].dims
        count = dims[1] if len(dims) == 3 else -1
        is_flat = POINTS in config.inputs and len(config.inputs[POINTS].dims) == 2
        row: tuple[int | str, ...] = (count * self._values if count > 0 else "V",) if is_flat else ("P", self._values)
        inputs: Patterns = {POINTS: ("M", *row)}
        if INDICES in config.inputs:
            inputs = {POINTS: ("R", *row), INDICES: ("M",)}
            expect_type("input", INDICES, config.inputs, INT32, "TYPE_INT64")
        super().__init__(config, resources, inputs, {KEYPOINTS: ("M", "P", 3)})
        self._clips = config.parameter("clip", bool, False)

    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        points = outputs[KEYPOINTS][:count]
        candidates = len(tensors[POINTS])
        chosen = tensors[INDICES][:count] if INDICES in tensors else np.arange(count)
        if (outside := chosen[(chosen < 0) | (chosen >= candidates)]).size:
            raise BadValueError(INDICES, f"expected 0 to {candidates - 1}, got {outside[0]}")
        rows = tensors[POINTS][chosen]
        points[..., 2] = 1
        points[..., : self._values] = rows.reshape(*points.shape[:2], self._values)
        places = points[..., :2]
        if TRANSFORM in tensors:
            places *= tensors[TRANSFORM][:2]
            places += tensors[TRANSFORM][2:]
        if self._clips and SIZE in tensors:
            np.clip(places, 0, tensors[SIZE][::-1], out=places)
