"""Ultralytics' exports with `nms=True`, cut back to the plain head. The graph's thresholds become the defaults.

Its NMS is a traced loop over the images, with shapes that depend on the scores, and for oriented boxes it has no
NMS node. So the cut lies before all of that, and not at a node.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import NodeList, constants_of, dependents
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.ultralytics_heads import BOX, ROW_START, centres_and_sizes, with_plain_head

_PREDICT_SCORE, _PREDICT_LIMIT = 0.25, 300  # `predict` applies its own defaults to the graph's rows
_ORIENTED_CANVAS = 8  # the canvas's longer side, in the units in which the graph compares oriented boxes
_SPLITS_OR_PADS = ("Split", "Slice", "Concat", "Cast")
_PROBE_BOX, _PROBE_AS_CORNERS = (32, 24, 48, 40), (8, 4, 56, 44)


class _Thresholds(NamedTuple):
    score_threshold: float
    iou_threshold: float
    agnostic: bool


def box_unit(file: OnnxFile) -> float:
    """Pixels in a unit of the oriented boxes. ProbIoU has an epsilon, so small boxes must keep the graph's units."""
    return max(file.canvas.height, file.canvas.width) / _ORIENTED_CANVAS


def without_nms(file: OnnxFile, oriented: bool) -> OnnxFile:
    best_class = next((node for node in reversed(file.graph.node) if node.op_type == "ArgMax"), None)
    if best_class is None:
        raise _unknown(file, "no node picks a box's class")
    head, rule, table = _head_before(file, best_class), _rule(file, best_class, oriented), file.graph.output[0].name
    file, samples = file.sampled([head])
    channels, (limit, keeps_boxes) = samples[head].shape[1], _probe(file, head, samples[head], table)

    nodes = NodeList("uncut")
    rows = nodes.add("Transpose", nodes.cast(head, np.float32), perm=[0, 2, 1])
    boxes = centres_and_sizes(nodes, rows) if keeps_boxes and not oriented else nodes.columns(rows, 0, BOX)
    if oriented:
        boxes = nodes.add("Div", boxes, nodes.floats(box_unit(file)))
    defaults = {
        "score_threshold": max(rule.score_threshold, _PREDICT_SCORE),
        "max_detections": min(limit, _PREDICT_LIMIT),
    }
    if not file.source.no_nms:
        defaults |= {"iou_threshold": rule.iou_threshold, "agnostic": rule.agnostic}
    columns = [boxes, nodes.columns(rows, BOX, channels)]
    return with_plain_head(file.knowing("its NMS", **defaults), table, nodes, columns, box_units="pixels")


def _head_before(file: OnnxFile, best_class: onnx.NodeProto) -> str:
    """The head is transposed, perhaps padded, and split into boxes, scores and the rest."""
    makers = {name: node for node in file.graph.node for name in node.output}
    node = makers.get(best_class.input[0])
    while node is not None and node.op_type in _SPLITS_OR_PADS:
        node = makers.get(node.input[0])
    if node is None or node.op_type != "Transpose":
        raise _unknown(file, "its scores do not come from a transposed head")
    return node.input[0]


def _rule(file: OnnxFile, best_class: onnx.NodeProto, oriented: bool) -> _Thresholds:
    """The metadata holds none of this."""
    scores, score_threshold = _first_test(file, "Greater", after=best_class.input)
    overlaps, iou_threshold = _first_test(file, "Greater" if oriented else "NonMaxSuppression", after=scores.output)
    agnostic = overlaps.input[0] not in dependents(file.graph, best_class.output)
    return _Thresholds(score_threshold, iou_threshold, agnostic)


def _first_test(file: OnnxFile, op_type: str, after: Sequence[str]) -> tuple[onnx.NodeProto, float]:
    """Return the first node of this type that tests what follows from `after`, and its threshold."""
    constants, later = constants_of(file.graph), dependents(file.graph, after)
    for node in file.graph.node:
        if node.op_type == op_type and node.input[0] in later:
            for name in constants.keys() & node.input[1:4]:
                if (bound := onnx.numpy_helper.to_array(constants[name])).size == 1 and bound.dtype.kind == "f":
                    return node, float(f"{bound.item():.7g}")
    raise _unknown(file, f"no {op_type} node holds a threshold")


def _probe(file: OnnxFile, head: str, sample: np.ndarray, table: str) -> tuple[int, bool]:
    """Run the NMS on one made-up candidate. Return its number of rows, and whether it leaves a box as it is."""
    candidates = np.zeros_like(sample)
    candidates[:, : BOX + 1, 0] = [*_PROBE_BOX, 1]
    rows = file.run(file.noise(file.canvas) | {head: candidates}, [table])[table]
    first = tuple(rows[0, 0, :ROW_START]) if rows.ndim == 3 else ()
    if first not in ((*_PROBE_BOX, 1, 0), (*_PROBE_AS_CORNERS, 1, 0)):
        raise _unknown(file, "it does not give rows of a box, a score and a class")
    return rows.shape[1], first[:BOX] == _PROBE_BOX


def _unknown(file: OnnxFile, cause: str) -> BoxsieveError:
    return file.error(f"its metadata says nms=True, but {cause}: export it again without nms=True")
