"""TensorRT's EfficientNMS_TRT node, as `efficient_nms`."""

from typing import Any

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.pipeline import DETECTIONS, Target
from boxsieve.detectors.sources.nms_nodes.node import (
    FP32,
    INT32,
    LARGEST_FRACTION,
    NODE_OPTIONS,
    Replacement,
    RestoredOutputs,
    as_written,
    in_other_order,
    may_change,
    output_types,
    plugin_attributes,
    plugin_inputs,
    with_given_thresholds,
)
from boxsieve.detectors.sources.onnx_file import OnnxFile

_ATTRIBUTES: dict[str, Any] = {
    "score_threshold": as_written,
    "iou_threshold": as_written,
    "max_output_boxes": int,
    "background_class": int,
    "box_coding": int,
    "score_activation": bool,
    "class_agnostic": bool,
}


def replacement(file: OnnxFile, node: onnx.NodeProto, _: Target) -> Replacement:
    file.options.allow_only(NODE_OPTIONS, "a graph with an EfficientNMS_TRT node")
    names = [name for name in node.input if name]
    if len(names) not in (2, 3) or len(node.output) != 4:
        raise file.error("expected the EfficientNMS_TRT node to have 2 or 3 inputs and 4 outputs")
    parameters = with_given_thresholds(file, node, plugin_attributes(file, node, _ATTRIBUTES), "max_output_boxes")
    file, samples = file.sampled(names[:2], shared=names[2:])

    nodes = NodeList("cut")
    tensors = plugin_inputs(file, nodes, names, samples)
    roles = zip(tensors, ("boxes", "scores", "anchors"), strict=False)
    inputs = [nodes.add("Identity", tensor.name, output=role) for tensor, role in roles]
    return Replacement(
        file.followed_by(nodes),
        "efficient_nms",
        inputs,
        parameters,
        classes=tensors[1].dims[1],
        input_dims={"boxes": [-1, -1, 4]} if len(tensors[0].dims) == 3 else None,
        results=_results(file, node, parameters["max_output_boxes"], samples[names[0]].dtype),
        notes=_doubts_about_units(file, node.output[1], [samples[name] for name in names[::2]]),
    )


def _results(file: OnnxFile, node: onnx.NodeProto, limit: int, floats: np.dtype) -> RestoredOutputs:
    nodes, unchanged = NodeList("restore"), {}
    types = output_types(file, node, (INT32, floats, floats, INT32))
    for (name, dtype), served, own in zip(types.items(), DETECTIONS, (INT32, FP32, FP32, INT32), strict=False):
        value = in_other_order(file, nodes, served, axis=2) if served == "detection_boxes" else served
        nodes.cast(value, dtype, output=name)
        if (value, dtype) == (served, own):
            unchanged[name] = served
    return RestoredOutputs(nodes, limit, unchanged)


def _doubts_about_units(file: OnnxFile, boxes_output: str, boxes_and_anchors: list[np.ndarray]) -> list[str]:
    """These affect only the photo ensemble, so they do not stop the export."""
    if file.options.box_units or file.options.box_format:
        return []
    if max(np.abs(each).max(initial=0) for each in boxes_and_anchors) <= LARGEST_FRACTION:
        doubt = "the node's boxes look like fractions of the input"
    elif may_change(file.graph, boxes_output):
        doubt = "the graph may change the boxes after the node"
    else:
        return []
    return [f"Warning: {doubt}, but photos' boxes assume x, y pixels: check --box-units and --box-format"]
