"""A detector as the steps of an ensemble, before a target is chosen.

A tensor that passes between steps is called `<step>.<output>`, such as `preprocess.images`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from boxsieve.steps.canvas import Canvas

PREPROCESS = "preprocess"
NMS = "nms"  # the step that gives the detections, and the only one that heeds request parameters
DETECTIONS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes", "detection_indices")


class GraphStep(NamedTuple):
    """Runs on TensorRT or on ONNX Runtime."""

    name: str
    graph: onnx.ModelProto
    sources: Mapping[str, str]  # for each input
    # Each input's dims on the smallest, the usual and the largest canvas, where the graph has free sizes.
    ranges: Mapping[str, Sequence[tuple[int, ...]]] | None = None
    largest_outputs: Mapping[str, tuple[int, ...]] | None = None  # likewise: dims on the largest canvas asked for


class OperatorStep(NamedTuple):
    name: str
    operator: str
    parameters: Mapping[str, Any]
    sources: Mapping[str, str]
    input_dims: Mapping[str, Sequence[int]] | None = None  # where they differ from the operator's usual ones


class Pipeline(NamedTuple):
    """The photo ensemble is preprocessing and `steps`. In its twin, the client's tensors replace the preprocessing."""

    canvas: Canvas
    steps: Sequence[GraphStep | OperatorStep]
    outputs: Mapping[str, str]  # by the name that clients see
    twin_inputs: Mapping[str, str]
    twin_outputs: Mapping[str, str]
    class_names: Sequence[str] | None
    max_batch_size: int
    notes: Sequence[str] = ()  # what the user should know about the result


def tensors_of(step: str, *names: str) -> dict[str, str]:
    return {name: f"{step}.{name}" for name in names}
