"""TensorRT's EfficientNMS_TRT node, as `efficient_nms`."""

from typing import Any

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.pipeline import DETECTIONS
from boxsieve.detectors.sources.nms_nodes.node import (
    FP32,
    INT32,
    NODE_FLAGS,
    Replacement,
    RestoredOutputs,
    as_written,
    check_units,
    in_other_order,
    output_types,
    plugin_attributes,
    plugin_inputs,
    reaches_an_output_unchanged,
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


def replacement(file: OnnxFile, node: onnx.NodeProto) -> Replacement:
    file.source.allow_only(NODE_FLAGS, "a graph with an EfficientNMS_TRT node")
    names = [name for name in node.input if name]
    if len(names) not in (2, 3) or len(node.output) != 4:
        raise file.error("expected the EfficientNMS_TRT node to have 2 or 3 inputs and 4 outputs")
    parameters = with_given_thresholds(file, node, plugin_attributes(file, node, _ATTRIBUTES), "max_output_boxes")
    file, samples = file.sampled(names[:2], shared=names[2:])
    check_units(file, *(samples[name] for name in names[::2]))
    if not (reaches_an_output_unchanged(file.graph, node.output[1]) or file.source.is_told("box_units", "box_format")):
        raise file.error(
            "it changes the boxes after its EfficientNMS_TRT node, but photos get the node's own: "
            "say what those are, with --box-units and --box-format"
        )
    if len(names) == 2 and file.source.box_format in ("xyxy", "cxcywh"):  # with anchors, its boxes are offsets
        parameters["box_coding"] = int(file.source.box_format == "cxcywh")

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
