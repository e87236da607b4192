"""Heads that have chosen each box's class: rows of a box, its score and its class."""

import functools

import numpy as np
import onnx

from boxsieve.core.class_names import check_ids_are_places
from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.sources.head import HEAD_FLAGS, NEVER, Head, HeadLayout, Outputs, with_opset
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name

_SCORE, _CLASS = 4, 5
_DEFAULTS = {"default_score_threshold": 0.25, "iou_threshold": 0.45, "max_output_size": 300}  # as for a YOLO head
_SWAPPED_AXES = (1, 0, 3, 2)
_COLUMNS = ("boxes", "scores", "labels")
OPSET = 11  # of the nodes that are added


def has_columns_apart(file: OnnxFile) -> bool:
    return set(file.source.use_output or (original_name(info.name) for info in file.graph.output)) == set(_COLUMNS)


def with_table(file: OnnxFile, nodes: NodeList, table: str) -> OnnxFile:
    """Return the file with these nodes, and with `table` as its one output."""
    file = file.followed_by(nodes).taking("", use_output=None)
    file.graph.ClearField("output")
    file.graph.output.append(onnx.ValueInfoProto(name=table))
    return file


def _prepare(file: OnnxFile) -> OnnxFile:
    file, nodes = with_opset(file, OPSET), NodeList("joined")
    outputs = {original_name(info.name): info.name for info in file.graph.output}
    if not (has_columns_apart(file) and outputs.keys() >= set(_COLUMNS)):
        return file
    values = [nodes.cast(outputs[name], np.float32) for name in _COLUMNS]
    columns = [nodes.add("Reshape", each, nodes.integers([0, 0, -1])) for each in values]
    return with_table(file, nodes, nodes.add("Concat", *columns, axis=2))


def _fits(outputs: Outputs) -> bool:
    return len(outputs.tensors) == len(outputs.tables) == 1 and outputs.tables[0].dims[1] == _CLASS + 1


def _read(outputs: Outputs) -> Head:
    source, (table,) = outputs.source, outputs.tables
    source.allow_only([*(name for name in HEAD_FLAGS if name != "score_format"), "box_format"], "--layout rows")
    if source.num_classes is None:
        check_ids_are_places(source.class_names)
    samples, classes = outputs.samples[table.name], outputs.stated_classes()
    ids = samples[..., _CLASS]
    if (ids != np.round(ids)).any():
        raise outputs.misfit(
            "its last column is not a class id: for one class with objectness, pass --layout yolo-objectness, "
            "for two classes --layout yolo, and for another order of columns --head FILE.py"
        )
    if classes is not None and ids.max() >= classes:
        raise outputs.misfit(f"{classes} classes are named, but it gives the class id {ids.max():.0f}")

    nodes = NodeList("head")
    values = nodes.cast(table.name, np.float32)
    boxes = _corners(nodes, nodes.columns(values, 0, _SCORE), source.box_format)
    score, label = (nodes.columns(values, column, column + 1) for column in (_SCORE, _CLASS))
    wanted = _is_wanted(nodes, label, outputs.chosen_classes(classes))
    nodes.add("Concat", label, nodes.add("Where", wanted, score, nodes.floats(NEVER)), boxes, axis=2, output="data")
    add_row_numbers(nodes, values)
    # Of the served operators, TVM's takes a box's class as a value, so that their count need not be known.
    parameters = _DEFAULTS | source.nms_parameters(*_DEFAULTS) | {"force_suppress": bool(source.agnostic)}
    return Head(nodes, "tvm_nms", ["data", "valid_count", "indices"], parameters, classes)


def _corners(nodes: NodeList, boxes: str, box_format: str | None) -> str:
    if box_format == "yxyx":
        return nodes.add("Gather", boxes, nodes.integers(_SWAPPED_AXES), axis=2)
    if box_format == "cxcywh":
        centres, halves = nodes.columns(boxes, 0, 2), nodes.add("Mul", nodes.columns(boxes, 2, 4), nodes.floats(0.5))
        return nodes.add("Concat", nodes.add("Sub", centres, halves), nodes.add("Add", centres, halves), axis=2)
    return boxes


def _is_wanted(nodes: NodeList, label: str, chosen: list[int] | None) -> str:
    if chosen is None:
        return nodes.add("Greater", label, nodes.floats(-0.5))  # padding has the class -1
    matches = [nodes.add("Equal", label, nodes.floats(each)) for each in chosen]
    return functools.reduce(functools.partial(nodes.add, "Or"), matches)


def add_row_numbers(nodes: NodeList, table: str) -> None:
    """Add `valid_count` [N,1] and `indices` [N,B], which say that every row takes part."""
    shape = nodes.add("Shape", table)
    images, rows = nodes.batch_size(table), nodes.add("Gather", shape, nodes.integers(1))
    numbers = nodes.add("Range", nodes.integers(0), rows, nodes.integers(1))
    per_image = nodes.add("Concat", images, nodes.integers([1]), axis=0)
    nodes.add("Expand", nodes.cast(rows, np.int32), per_image, output="valid_count")
    nodes.add("Expand", nodes.cast(numbers, np.int32), per_image, output="indices")


ROWS = HeadLayout(
    "one output [N,B,6] of corners, score and class, or the three outputs boxes, scores and labels",
    _fits,
    _read,
    prepare=_prepare,
)
