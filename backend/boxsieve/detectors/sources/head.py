"""What heads without NMS share. A layout follows from shapes, metadata and flags, and is not guessed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxsieve.core.class_names import class_count
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import NodeList, Tensor, opset_of
from boxsieve.detectors.options import PRESETS
from boxsieve.detectors.pipeline import Claims, ModelOutput, OperatorStep, Pipeline, detections_of, tensors_of
from boxsieve.detectors.sources.image_input import INPUT_FLAGS
from boxsieve.detectors.sources.model_file import is_from_ultralytics, read_model
from boxsieve.detectors.sources.network import NETWORK, network_of
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples, original_name
from boxsieve.detectors.sources.source import Source

_SELECTION_FLAGS = ("no_nms", "classes", "agnostic")
HEAD_FLAGS = (*INPUT_FLAGS, *_SELECTION_FLAGS, "layout", "use_output", "num_classes", "box_units", "score_format")
NEVER = float(np.finfo(np.float32).min)  # as a score or as a logit, it passes no threshold
SCORE_TOLERANCE = 1e-3  # a sigmoid can round to just outside [0, 1], in FP16 by this much
_LARGEST_FRACTION = 2  # normalised boxes reach somewhat beyond the image


class Head(NamedTuple):
    """How a graph's outputs become detections."""

    nodes: NodeList  # from the outputs to the operator's inputs
    operator: str
    inputs: Sequence[str]  # tensors of `nodes`, with the operator's names for them
    parameters: Mapping[str, Any]
    classes: int | None  # None if the head gives class ids, and nothing says how many there are
    input_dims: Mapping[str, Sequence[int]] | None = None  # where they differ from the operator's usual ones
    has_extras: bool = False
    others: Sequence[Tensor] = ()  # outputs that NMS does not read, such as mask prototypes
    raw_scores: str | None = None  # as in `Claims`
    preset: str | None = None  # where all heads of this shape prepare photos alike


@dataclass(frozen=True)
class Outputs:
    """A graph's outputs, with their values for noise images."""

    file: OnnxFile
    samples: Samples
    forms: str  # the layouts that export understands, for messages

    @property
    def source(self) -> Source:
        return self.file.source

    @property
    def tensors(self) -> list[Tensor]:
        return [Tensor(name, value.dtype, value.shape[1:]) for name, value in self.samples.items()]

    @property
    def tables(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if len(tensor.dims) == 2]

    def misfit(self, cause: str) -> BoxsieveError:
        listed = "".join(f"  {tensor._replace(name=original_name(tensor.name))}\n" for tensor in self.tensors)
        return self.file.error(f"{cause}.\nIts outputs:\n{listed}{self.forms}")

    def stated_classes(self, by_shape: int | None = None) -> int | None:
        count, names = self.source.num_classes, self.source.class_names
        named = class_count(names, by_shape or count) if names else None
        if count and named and count != named:
            raise self.misfit(f"the class counts differ: {count} by --num-classes, {named} by --class-names")
        return count or named

    def chosen_classes(self, classes: int | None) -> list[int] | None:
        """Return `--classes`, checked against the head's count if that is known."""
        chosen = self.source.classes
        if chosen and classes is not None and max(chosen) >= classes:
            raise self.file.error(f"--classes: expected ids below {classes}, got {max(chosen)}")
        return sorted(set(chosen)) if chosen else None

    def check_values(self, boxes: np.ndarray, scores: np.ndarray) -> None:
        """Values that contradict the defaults are a reason to ask."""
        if self.source.score_format is None and (scores.min() < -SCORE_TOLERANCE or scores.max() > 1 + SCORE_TOLERANCE):
            raise self.misfit(
                f"its class scores run from {scores.min():.3g} to {scores.max():.3g}: check the class count, "
                "or say what they are with --score-format"
            )
        if self.source.box_units is None and np.abs(boxes).max() <= _LARGEST_FRACTION:
            raise self.misfit("its boxes look like fractions of the input: pass --box-units normalized or pixels")


class HeadLayout(NamedTuple):
    """One value of `--layout`."""

    form: str  # its outputs, and what it must be told
    fits: Callable[[Outputs], bool]  # by the shapes alone
    read: Callable[[Outputs], Head]
    needs_flag: bool = True  # unless its shapes tell it from every other layout
    prepare: Callable[[OnnxFile], OnnxFile] = lambda file: file  # before the graph is run, as for the family's canvas


def with_opset(file: OnnxFile, version: int) -> OnnxFile:
    """Return the file with a graph to which nodes of this opset can be added."""
    if opset_of(file.model) >= version:
        return file
    try:
        model = onnx.version_converter.convert_version(read_model(file.path), version)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise file.error(
            f"its opset is too old, and ONNX cannot convert it: export it at {version} or later"
        ) from error
    return OnnxFile.of(file.path, model, file.source)


def head_pipeline(file: OnnxFile, head: Head) -> Pipeline:
    if head.preset is not None:
        file = file.knowing(f"the {head.preset} family", **PRESETS[head.preset])
    carried = {
        original_name(tensor.name): head.nodes.add("Identity", tensor.name, output=f"carried_{index}")
        for index, tensor in enumerate(head.others)
    }
    nms = OperatorStep("nms", head.operator, head.parameters, tensors_of(NETWORK, *head.inputs), head.input_dims)
    outputs = detections_of(nms)
    if head.has_extras:
        outputs["detection_extras"] = ModelOutput(f"{nms.name}.detection_extras")
    if clashes := sorted(outputs.keys() & carried.keys()):
        raise file.error(f"its output {clashes[0]!r} has the name of one that NMS adds: rename it")
    outputs = {name: ModelOutput(f"{NETWORK}.{tensor}") for name, tensor in carried.items()} | outputs
    network = network_of(file.followed_by(head.nodes), [*head.inputs, *carried.values()])
    return Pipeline(
        network.canvas,
        [network.step, nms],
        outputs=outputs,
        tensor_model_inputs=file.tensor_model_inputs,
        tensor_model_outputs=outputs,
        class_names=None if head.classes is None else file.class_names(head.classes),
        max_batch_size=file.max_batch_size,
        notes=network.notes,
        claims=_claims(file, head),
        class_count=head.classes,
    )


def _claims(file: OnnxFile, head: Head) -> Claims | None:
    source = file.source
    is_its_own_head = head.operator == "yolo_nms" and source.layout in (None, "yolo") and source.head is None
    if is_from_ultralytics(file.metadata) and is_its_own_head:
        return None  # Ultralytics says what it is
    return Claims(
        source.layout,
        source.score_format or "probabilities",
        source.box_format,
        source.background_class,
        head.raw_scores,
        has_own_head=source.head is not None,
    )
