"""A detector as steps and typed outputs: what a source adapter makes, and a writer reads.

A tensor that passes between steps is called `<step>.<output>`, such as `preprocess.images`.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import onnx

from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model_config import TensorConfig

PREPROCESS = "preprocess"


class Kind(Enum):
    COUNT = auto()
    BOXES = auto()  # corners in the network's coordinates, which the photo model takes to the photo's pixels
    SCORES = auto()
    CLASSES = auto()
    INDICES = auto()
    KEYPOINTS = auto()  # this and the next two come from the steps of `finish.py`
    CORNERS = auto()
    MASKS = auto()
    RAW = auto()  # as the network gave it, such as a detection's extra channels or mask prototypes


class ModelOutput(NamedTuple):
    source: str
    kind: Kind = Kind.RAW


DETECTIONS = {
    "num_detections": Kind.COUNT,
    "detection_boxes": Kind.BOXES,
    "detection_scores": Kind.SCORES,
    "detection_classes": Kind.CLASSES,
    "detection_indices": Kind.INDICES,
}


class Attachment(NamedTuple):
    """How a graph runs on each detection's crop."""

    name: str
    canvas: Canvas
    batch_size: int
    margin: float
    for_classes: Sequence[int] | None
    class_names: Sequence[str] | None  # the network's own
    source: str  # its file, as it was given
    sha256: str
    fp16: bool

    @property
    def output(self) -> str:
        return f"detection_{self.name}"


class GraphStep(NamedTuple):
    """Runs on TensorRT or on ONNX Runtime."""

    name: str
    graph: onnx.ModelProto
    sources: Mapping[str, str]  # for each input
    # Each input's dims on the smallest, the usual and the largest canvas, where the graph has free sizes.
    ranges: Mapping[str, Sequence[tuple[int, ...]]] | None = None
    largest_outputs: Mapping[str, tuple[int, ...]] | None = None  # likewise: dims on the largest canvas asked for
    from_file: bool = False  # a user's graph, and not one that export traced
    fixed_batch: int | None = None
    plan_graph: onnx.ModelProto | None = None  # for TensorRT, where sizes within `graph` depend on values
    plan_notes: Sequence[str] = ()  # what the user should know where a plan runs it
    attachment: Attachment | None = None  # with one, `sources` are those of `steps/crops.py`


class OperatorStep(NamedTuple):
    name: str
    operator: str
    parameters: Mapping[str, Any]
    sources: Mapping[str, str]
    input_dims: Mapping[str, Sequence[int]] | None = None  # where they differ from the operator's usual ones


class FinishStep(NamedTuple):
    """One of `steps/finish`. In the photo model it also gets the way back to the photo."""

    name: str
    operator: str
    parameters: Mapping[str, Any]
    sources: Mapping[str, str]  # among them `num_detections` and `detection_boxes`
    rows: Mapping[str, TensorConfig]  # each output, with the dims of one detection
    passes_on: Sequence[str] = ()  # inputs that are outputs too
    has_kernel: bool = False  # without one, an ensemble runs it on the CPU, which spares two CUDA contexts


class Claims(NamedTuple):
    """How a head was described, where its file does not say what it is. The trial run tests these."""

    layout: str | None
    score_format: str
    box_format: str | None
    background_class: int | None
    raw_scores: str | None  # the network's tensor [N,B,C] before any sigmoid or softmax, where the user chooses those
    has_own_head: bool


class Pipeline(NamedTuple):
    """The photo model is preprocessing and `steps`. In the tensor model, the client's tensors replace the former."""

    canvas: Canvas
    steps: Sequence[GraphStep | OperatorStep | FinishStep]
    outputs: Mapping[str, ModelOutput]  # by the name that clients see
    tensor_model_inputs: Mapping[str, str]
    tensor_model_outputs: Mapping[str, ModelOutput]
    class_names: Sequence[str] | None
    max_batch_size: int
    notes: Sequence[str] = ()  # what the user should know about the result
    clips_boxes: bool = True  # to the photo
    claims: Claims | None = None
    class_count: int | None = None  # class ids are below it. A head that gives ids need not say

    @property
    def attached(self) -> list[tuple[GraphStep, Attachment]]:
        return [(step, step.attachment) for step in self.steps if isinstance(step, GraphStep) and step.attachment]

    @property
    def detection_step(self) -> str:
        """The step that gives the boxes. Only it heeds request parameters, and takes boxes back to the photo."""
        (source,) = (output.source for output in self.outputs.values() if output.kind is Kind.BOXES)
        for step in reversed(self.steps):
            if isinstance(step, FinishStep) and source.startswith(f"{step.name}."):
                source = step.sources["detection_boxes"]
        return source.partition(".")[0]


def detections_of(step: OperatorStep) -> dict[str, ModelOutput]:
    return {name: ModelOutput(f"{step.name}.{name}", kind) for name, kind in DETECTIONS.items()}


def tensors_of(step: str, *names: str) -> dict[str, str]:
    return {name: f"{step}.{name}" for name in names}
