"""Ultralytics' heads that give finished rows, as its plain head [N,4+C+E,B], so that one reading serves them all."""

from typing import Any

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.sources.head import Outputs
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.source import METADATA

BOX, _SCORE, _CLASS, ROW_START = 4, 4, 5, 6  # a row is a box, its score, its class and then the extra channels


def has_class_scores(outputs: Outputs) -> bool:
    """Whether its one table has a score for each class after the box, in place of a score and a class."""
    (table,) = outputs.tables
    last = outputs.samples[table.name][..., -1]
    return table.dims[1] - BOX == outputs.stated_classes() and (table.dims[1] != ROW_START or (last % 1).any())


def from_rows(outputs: Outputs, has_corners: bool) -> OnnxFile:
    """Each row becomes a candidate that has a score for its own class alone."""
    (table,), classes = outputs.tables, outputs.stated_classes()
    if classes is None:
        raise outputs.misfit("its metadata names no classes: give --class-names or --num-classes")
    ids = outputs.samples[table.name][..., _CLASS:ROW_START]
    if not ids.size or not np.isin(ids, range(classes)).all():
        raise outputs.misfit(f"its head needs no NMS, so expected rows of a box, a score and one of {classes} classes")
    nodes = NodeList("rows")
    rows = nodes.cast(table.name, np.float32)
    is_its_class = nodes.add(
        "Equal", nodes.columns(rows, _CLASS, ROW_START), nodes.floats(np.arange(classes)[None, None])
    )
    scores = nodes.add("Mul", nodes.cast(is_its_class, np.float32), nodes.columns(rows, _SCORE, _CLASS))
    boxes = centres_and_sizes(nodes, rows) if has_corners else nodes.columns(rows, 0, BOX)
    extras = [nodes.columns(rows, ROW_START, table.dims[1])] if table.dims[1] > ROW_START else []
    return with_plain_head(outputs.file, table.name, nodes, [boxes, scores, *extras], no_nms=True)


def centres_and_sizes(nodes: NodeList, rows: str) -> str:
    """Of rows that begin with corners."""
    low, high = nodes.columns(rows, 0, 2), nodes.columns(rows, 2, BOX)
    centres = nodes.add("Mul", nodes.add("Add", low, high), nodes.floats(0.5))
    return nodes.add("Concat", centres, nodes.add("Sub", high, low), axis=2)


def with_plain_head(file: OnnxFile, table: str, nodes: NodeList, columns: list[str], **facts: Any) -> OnnxFile:
    """Return the file with these `columns` [N,B,...] in place of its output `table`, and with these facts."""
    head = nodes.add("Transpose", nodes.add("Concat", *columns, axis=2), perm=[0, 2, 1], output="plain_head")
    file = file.followed_by(nodes)
    next(info for info in file.graph.output if info.name == table).CopyFrom(onnx.ValueInfoProto(name=head))
    return file.taking(METADATA, layout="yolo", use_output=None, **facts)
