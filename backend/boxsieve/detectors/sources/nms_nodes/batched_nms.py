"""MMDeploy's TRTBatchedNMS node, as `combined_nms`: both pass `score > threshold` and suppress at `IoU > threshold`."""

from typing import Any

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList, attributes_of, constants_of, dependents
from boxsieve.detectors.sources.nms_nodes.node import (
    INT32,
    KEEP_VALUES,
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
    "keep_topk": int,
    "topk": int,
    "num_classes": int,
    "background_label_id": int,
    "clip_boxes": bool,
    "is_normalized": bool,  # the plugin's IoU is the same either way
    "return_index": bool,
}
_LARGEST_TOP_K = 3840  # of TensorRT's layer


def replacement(file: OnnxFile, node: onnx.NodeProto) -> Replacement:
    file.source.allow_only(NODE_FLAGS, "a graph with a TRTBatchedNMS node")
    if len(node.input) != 2 or len(node.output) not in (2, 3):
        raise file.error("expected the TRTBatchedNMS node to have 2 inputs and 2 or 3 outputs")
    if file.source.box_format == "cxcywh":
        raise file.error("--box-format: TRTBatchedNMS takes corners, so expected xyxy or yxyx")
    attributes = with_given_thresholds(file, node, plugin_attributes(file, node, _ATTRIBUTES), "keep_topk")
    dets, labels = node.output[:2]
    keeps_dets = reaches_an_output_unchanged(file.graph, dets) or _is_only_split(file.graph, dets)
    if not (keeps_dets and reaches_an_output_unchanged(file.graph, labels)):
        raise file.error("it changes or drops the boxes or labels of its TRTBatchedNMS node: end the graph there")
    file, samples = file.sampled(node.input)
    check_units(file, samples[node.input[0]])
    if attributes.get("clip_boxes", True) and not file.canvas.normalized_boxes:
        raise file.error(
            "its TRTBatchedNMS node clips the boxes to [0,1], but they are pixels: set its clip_boxes to 0"
        )

    nodes = NodeList("cut")
    boxes, scores = plugin_inputs(file, nodes, node.input, samples)
    (rows, classes), limit, top_k = scores.dims, attributes["keep_topk"], attributes.get("topk", 0)
    if attributes.get("num_classes", classes) != classes:
        raise file.error(f"its TRTBatchedNMS node is for {attributes['num_classes']} classes, but gets {classes}")
    nodes.add("Reshape", boxes.name, nodes.integers([0, 0, -1, 4]), output="boxes")
    value = scores.name
    if (background := attributes.get("background_label_id", 0)) >= 0:
        value = nodes.add("Mul", value, nodes.constant(np.float32(np.arange(classes) != background)))
    picks_best = top_k > 0 and (top_k < rows or -1 in file.inputs.size)
    nodes.add("Identity", _best_of_each_class(nodes, value, top_k) if picks_best else value, output="scores")
    parameters = {
        "max_output_size_per_class": limit,
        "max_total_size": limit,
        "iou_threshold": attributes["iou_threshold"],
        "score_threshold": attributes["score_threshold"],
        "clip_boxes": attributes.get("clip_boxes", True),
    }
    results = _results(file, node, limit, samples[node.input[0]].dtype, rows if len(boxes.dims) == 3 else 0)
    inputs = ["boxes", "scores"]
    new = Replacement(file.followed_by(nodes), "combined_nms", inputs, parameters, classes, None, results)
    if not picks_best or top_k <= _LARGEST_TOP_K:
        return new
    note = f"TensorRT cannot pick a class's best {top_k} boxes, so NMS sees all that pass the threshold"
    every_box = onnx.helper.make_node("Identity", [value], ["scores"])
    return new._replace(plan_node=every_box, plan_notes=[note] if top_k < rows else [])


def _is_only_split(graph: onnx.GraphProto, dets: str) -> bool:
    """Whether its columns become outputs of their own, with all their rows."""
    reached, constants = dependents(graph, [dets]), constants_of(graph)

    def takes_columns(node: onnx.NodeProto) -> bool:
        given = [onnx.numpy_helper.to_array(constants[x]).tolist() if x in constants else None for x in node.input]
        if node.op_type == "Slice":
            return given[3:] in ([[2]], [[-1]], [[2], [1]], [[-1], [1]])  # axes and steps
        keeps_order = node.op_type == "Split" or (node.op_type == "Gather" and isinstance(given[1], int))
        return keeps_order and attributes_of(node).get("axis") in (2, -1)

    return any(info.name in reached for info in graph.output) and all(
        node.op_type in KEEP_VALUES - {"Concat"} or (node.input[0] == dets and takes_columns(node))
        for node in graph.node
        if not reached.isdisjoint(node.input)
    )


def _best_of_each_class(nodes: NodeList, scores: str, top_k: int) -> str:
    """The other scores become 0."""
    shape = nodes.add("Shape", scores)
    rows, most = nodes.add("Gather", shape, nodes.integers([1])), nodes.integers([top_k])
    count = nodes.add("Where", nodes.add("Less", rows, most), rows, most)
    nodes.nodes.append(onnx.helper.make_node("TopK", [scores, count], ["cut/best", "cut/best_rows"], axis=1))
    zeros = nodes.add("Expand", nodes.constant(np.float32(0)), shape)
    return nodes.add("ScatterElements", zeros, "cut/best_rows", "cut/best", axis=1)


def _results(
    file: OnnxFile, node: onnx.NodeProto, limit: int, floats: np.dtype, boxes_per_class: int
) -> RestoredOutputs:
    """`dets` [N,K,5], then labels and box indices, which are -1 past the last detection."""
    nodes = NodeList("restore")
    scores = nodes.add("Reshape", "detection_scores", nodes.integers([0, 0, 1]))
    dets = nodes.add("Concat", in_other_order(file, nodes, "detection_boxes", axis=2), scores, axis=2)
    is_padding = nodes.add("Less", "detection_indices", nodes.constant(np.int32(0)))
    labels = nodes.add("Sub", "detection_classes", nodes.cast(is_padding, INT32))
    first_of_class = nodes.add("Mul", "detection_classes", nodes.constant(np.int32(boxes_per_class)))
    values = dets, labels, nodes.add("Add", "detection_indices", first_of_class)
    for (name, dtype), value in zip(output_types(file, node, (floats, INT32, INT32)).items(), values, strict=False):
        nodes.cast(value, dtype, output=name)
    return RestoredOutputs(nodes, limit)
