"""What the adapters return, and what those of TensorRT's plugins share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList, Tensor, names_read_by
from boxsieve.detectors.sources.image_input import INPUT_FLAGS
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples
from boxsieve.steps.canvas_config import IMAGES

NODE_FLAGS = (*INPUT_FLAGS, "box_format", "box_units")
FP32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
SWAPPED_AXES = (1, 0, 3, 2)
KEEP_VALUES = frozenset({"Cast", "Concat", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze"})
LARGEST_FRACTION = 2  # normalised boxes reach somewhat beyond the image


class RestoredOutputs(NamedTuple):
    """How the rest of the graph gets the node's outputs back."""

    nodes: NodeList  # from the operator's detections to those outputs
    limit: int  # the detections' rows
    unchanged: Mapping[str, str] = {}  # the outputs that are one of the detections' tensors as it is


class Replacement(NamedTuple):
    """An operator in place of the node."""

    file: OnnxFile  # with nodes that make `inputs`
    operator: str
    inputs: Sequence[str]  # with the operator's names for them
    parameters: Mapping[str, Any]
    classes: int
    input_dims: Mapping[str, Sequence[int]] | None = None
    results: RestoredOutputs | None = None  # without them, the operator replaces the rest of the graph too
    notes: Sequence[str] = ()
    plan_node: onnx.NodeProto | None = None  # in a plan, in place of the node with its output
    plan_notes: Sequence[str] = ()


def as_written(value: float) -> float:
    """0.45, and not 0.44999998807907104."""
    return float(str(np.float32(value)))


def computed_from(graph: onnx.GraphProto, sources: Collection[str]) -> set[str]:
    """Return `sources` and the tensors that depend on their values, and not only on their sizes."""
    reached = set(sources)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(names_read_by(node)):
            reached.update(node.output)
    return reached - {""}


def plugin_attributes(file: OnnxFile, node: onnx.NodeProto, kinds: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        values = np.ravel(onnx.helper.get_attribute_value(attribute))  # YOLOv7 writes lists of one
        if attribute.name in kinds and len(values) == 1 and values.dtype.kind in "if":
            attributes[attribute.name] = kinds[attribute.name](values[0])
        elif attribute.name not in ("plugin_version", "plugin_namespace"):
            raise file.error(f"{node.op_type}'s attribute {attribute.name!r} is unknown or not one number")
    return attributes


def with_given_thresholds(
    file: OnnxFile, node: onnx.NodeProto, attributes: dict[str, Any], limit: str
) -> dict[str, Any]:
    flags = {"score_threshold": "--score-threshold", "iou_threshold": "--iou-threshold", limit: "--max-detections"}
    attributes = attributes | file.source.nms_parameters(*flags)
    for name, flag in flags.items():
        if name not in attributes:
            raise file.error(f"the {node.op_type} node has no {name}: give one with {flag}")
    if attributes[limit] < 1:
        raise file.error(f"{limit} is {attributes[limit]}: give a limit with --max-detections")
    return attributes


def plugin_inputs(file: OnnxFile, nodes: NodeList, names: Sequence[str], samples: Samples) -> list[Tensor]:
    """Bring boxes, scores and any anchors to FP32, x before y, and the served shapes."""
    boxes, scores = (file.batch_first(name, samples[name]).dims for name in names[:2])
    rows, classes = scores[0], int(np.prod(scores[1:]))
    anchors_fit = all(samples[name].shape[1:] == (rows, 4) for name in names[2:])
    if len(scores) < 2 or boxes not in ((rows, 4), (rows, 1, 4), (rows, classes, 4)) or not anchors_fit:
        found = ", ".join(str(list(samples[name].shape)) for name in names)
        raise file.error(f"expected NMS of boxes [N,B,4] or [N,B,C,4], scores [N,B,C], anchors [N,B,4], got {found}")
    shapes = {"boxes": (rows, 4) if boxes == (rows, 1, 4) else boxes, "scores": (rows, classes), "anchors": (rows, 4)}

    tensors = []
    for name, (role, dims) in zip(names, shapes.items(), strict=False):
        value = nodes.add("Reshape", nodes.cast(name, FP32), nodes.integers([0, -1, *dims[1:]]))
        if role != "scores":
            value = in_other_order(file, nodes, value, axis=len(dims))
        if role == "anchors":  # usually one set for the whole batch
            shape = nodes.add("Concat", nodes.batch_size(IMAGES), nodes.integers([1, 1]), axis=0)
            value = nodes.add("Expand", value, shape)
        tensors.append(Tensor(value, FP32, dims))
    return tensors


def in_other_order(file: OnnxFile, nodes: NodeList, boxes: str, axis: int) -> str:
    """Go between the graph's order of x and y, and the operators'."""
    if file.source.box_format != "yxyx":
        return boxes
    return nodes.add("Gather", boxes, nodes.integers(SWAPPED_AXES), axis=axis)


def output_types(file: OnnxFile, node: onnx.NodeProto, usual: Sequence[np.dtype]) -> dict[str, np.dtype]:
    """Return the type that the graph expects of each of the node's outputs."""
    declared = [info for info in (*file.graph.value_info, *file.graph.output) if info.type.tensor_type.elem_type]
    types = {info.name: Tensor.declared_by(info).dtype for info in declared if info.name in node.output}
    return {name: types.get(name, dtype) for name, dtype in zip(node.output, usual, strict=False)}


def check_units(file: OnnxFile, *boxes: np.ndarray) -> None:
    if file.source.box_units is None and max(np.abs(each).max(initial=0) for each in boxes) <= LARGEST_FRACTION:
        raise file.error("its boxes look like fractions of the input: pass --box-units normalized or pixels")


def reaches_an_output_unchanged(graph: onnx.GraphProto, name: str) -> bool:
    copies = {name}
    for node in graph.node:
        if node.op_type in KEEP_VALUES - {"Shape"} and not copies.isdisjoint(node.input):
            copies.update(node.output)
    return any(info.name in copies for info in graph.output)
