"""Every box and score that an operator gets for one photo, in one form for all operators."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from boxsieve.detectors.pipeline import OperatorStep
from boxsieve.detectors.sources.head import NEVER

RAW_SCORES = "raw_scores"


class Candidates(NamedTuple):
    boxes: np.ndarray  # [B,4]: corners, in the network's units and order
    scores: np.ndarray  # [B,C]: as the graph gave them, before any sigmoid or softmax, and with any objectness
    extent: float  # the photo's longer side, in the boxes' units
    first_class: int  # the column of `scores` after any objectness


def read_candidates(step: OperatorStep, inputs: Mapping[str, np.ndarray]) -> Candidates | None:
    """Return None for an operator that decodes boxes itself. `inputs` has no batch axis."""
    parameters = step.parameters
    objectness = parameters.get("objectness", False)
    match step.operator:
        case "yolo_nms":
            rows = inputs["prediction"] if objectness else inputs["prediction"].T
            boxes, scores = _corners(rows[:, :4]), rows[:, 4:][:, : objectness + (parameters.get("nc") or rows.size)]
        case "tvm_nms":
            rows = inputs["data"][inputs["data"][:, 1] != NEVER]
            boxes, scores = rows[:, 2:6], rows[:, 1:2]
        case "efficient_nms" | "onnx_nms" | "combined_nms" if "anchors" not in inputs:
            boxes, scores = inputs["boxes"], inputs.get(RAW_SCORES, inputs["scores"])
            boxes = boxes[:, -1] if boxes.ndim == 3 else boxes  # the first class may be a background without boxes
            if parameters.get("box_coding") or parameters.get("center_point_box"):
                boxes = _corners(boxes)
        case _:
            return None
    extent = max(inputs["output_size"][::-1] / inputs["output_transform"][:2])
    return Candidates(boxes.astype(np.float64), scores.astype(np.float64), float(extent), int(objectness))


def _corners(boxes: np.ndarray) -> np.ndarray:
    centres, halves = boxes[:, :2].astype(np.float64), boxes[:, 2:] / 2
    with np.errstate(invalid="ignore"):  # an untrained head's sizes can overflow
        return np.hstack([centres - halves, centres + halves])
