"""ONNX's NonMaxSuppression and the nodes after it, as one operator that is checked against them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxsieve.core.class_names import check_ids_are_places
from boxsieve.detectors.graphs import NodeList, attributes_of, dependents, trace_back
from boxsieve.detectors.sources.nms_nodes.agreement import check_agreement
from boxsieve.detectors.sources.nms_nodes.node import (
    FP32,
    NODE_FLAGS,
    Replacement,
    as_written,
    check_units,
    computed_from,
)
from boxsieve.detectors.sources.nms_nodes.overlap import Overlap, read_overlap
from boxsieve.detectors.sources.nms_nodes.report import read_limit, read_report
from boxsieve.detectors.sources.nms_nodes.rig import NotUnderstoodError, Rig
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name
from boxsieve.detectors.sources.rows import add_row_numbers
from boxsieve.steps.canvas_config import IMAGES

_USUAL_LIMIT = 1000  # served outputs are padded, so they need one where the graph has none
_DATA_DEPENDENT_SIZES = frozenset({"Compress", "NonZero", "Unique"})


class _Rule(NamedTuple):
    per_class: int
    iou_threshold: float
    score_threshold: float | None
    limit: int = 0  # for an image


def replacement(file: OnnxFile, node: onnx.NodeProto) -> Replacement:
    file.source.allow_only([*NODE_FLAGS, "num_classes"], "a graph with a NonMaxSuppression node")
    if (corrected := _with_stated_coding(file, node)) is not None:
        with contextlib.suppress(NotUnderstoodError):  # or the flag is about boxes that are converted later
            others = (corrected if each.output == node.output else each for each in file.graph.node)
            return _replacement(file.with_nodes(others), corrected)
    try:
        return _replacement(file, node)
    except NotUnderstoodError as cause:
        raise file.error(
            f"it has its own NMS (NonMaxSuppression) and {cause}, so it cannot be cut: export it again without NMS.\n"
            f"Its outputs:\n{file.declared_outputs()}"
        ) from None


def _with_stated_coding(file: OnnxFile, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Return the node as `--box-format` has it, if that contradicts it."""
    stated = {"xyxy": 0, "cxcywh": 1}.get(file.source.box_format or "")
    if stated in (None, attributes_of(node).get("center_point_box", 0)):
        return None
    return onnx.helper.make_node(node.op_type, node.input, node.output, center_point_box=stated)


def _replacement(file: OnnxFile, node: onnx.NodeProto) -> Replacement:
    inputs = list(node.input[:2])
    if any(each.op_type in _DATA_DEPENDENT_SIZES for each in trace_back(file.graph, inputs)[0]):
        raise NotUnderstoodError("gives it a number of boxes that depends on the photo")
    rule = _rule(file, node)
    file, samples = file.sampled(inputs)
    box_shape, score_shape = (samples[name].shape for name in inputs)
    if len(score_shape) != 3 or box_shape != (file.sample_batch, score_shape[2], 4):
        raise NotUnderstoodError(f"gives it {list(box_shape)} and {list(score_shape)}, not [N,B,4] and [N,C,B]")
    rig = Rig(*_with_results(file, node))
    file, boxes = _with_box_table(dataclasses.replace(rig.file, fixed_batch=file.fixed_batch), rig)
    rig.file = dataclasses.replace(rig.file, model=file.model)
    classes = _label_count(rig) if rig.label_root else rig.classes

    report = read_report(rig, boxes, classes)
    if report.gives_rows:
        _check_tables(file, node)
    overlap = read_overlap(rig, node, boxes, report)
    limit, keeps_best = read_limit(rig, report, rule.per_class)
    most = rig.classes * (rule.per_class if -1 in file.inputs.size else min(rule.per_class, rig.rows))
    rule = rule._replace(limit=limit or min(most, _USUAL_LIMIT))
    notes = []
    if not keeps_best:
        notes.append(f"Of more than {limit} detections the best are served. ONNX Runtime keeps the lowest classes")
    if limit is None and most > _USUAL_LIMIT and file.source.max_detections is None:
        notes.append(f"The graph does not limit its detections: the best {_USUAL_LIMIT} are served (--max-detections)")

    nodes = NodeList("cut")
    corners = _mapped(nodes, boxes, report.box_map @ overlap.to_corners)
    if rig.label_root and overlap.plus_one:
        raise NotUnderstoodError("both enlarges the boxes and looks their labels up")
    if rig.label_root and not rig.label_count():
        new = _for_any_label(file, nodes, corners, rig, report.label_shift, classes, overlap)
    else:
        scores = _class_scores(nodes, rig, classes, report.label_shift)
        new = _operator(file, nodes, corners, scores, classes + report.label_shift, rig, overlap)
    check_agreement(rig, report, overlap, _with_rule(new, rule), rule.score_threshold, classes, rule.limit)
    file, samples = new.file.sampled([corners])  # only now is it known which boxes are served
    check_units(file, samples[corners])
    if (stated := file.source.num_classes) not in (None, new.classes):
        raise file.error(f"--num-classes is {stated}, but the graph has {new.classes}")
    given: dict[str, Any] = file.source.nms_parameters("score_threshold", "iou_threshold", "limit")
    if "limit" in given and rule.per_class >= rule.limit:  # then it never bound before the limit did
        given["per_class"] = given["limit"]
    return _with_rule(new, rule._replace(**given))._replace(file=file, notes=notes)


def _rule(file: OnnxFile, node: onnx.NodeProto) -> _Rule:
    names = [*node.input[2:], "", "", ""][:3]
    given = [name for name in names if name]
    if not computed_from(file.graph, [IMAGES]).isdisjoint(given):
        raise NotUnderstoodError("computes the node's thresholds from the photo")
    one_image = dataclasses.replace(file, fixed_batch=file.fixed_batch or 1)
    values = one_image.run(one_image.noise(file.canvas), given) if given else {}
    per_class, iou, score = (values[name].item() if name else None for name in names)
    if not per_class or per_class < 0:
        raise NotUnderstoodError("lets the node select no box")
    threshold = None if score is None or score == -np.inf else as_written(score)
    return _Rule(min(per_class, 2**31 - 1), as_written(iou or 0), threshold)


def _with_results(file: OnnxFile, node: onnx.NodeProto) -> tuple[OnnxFile, onnx.NodeProto, Sequence[str]]:
    """A graph that returns only the indices leaves it to its client to look the boxes and scores up."""
    after, nodes = dependents(file.graph, node.output), NodeList("lookup")
    outputs = [info.name for info in file.graph.output if info.name in after]
    if any(each.op_type not in ("Cast", "Identity") for each in trace_back(file.graph, outputs, node.output)[0]):
        return file, node, outputs
    rows = nodes.add("Gather", *node.output, nodes.integers([0, 2]), axis=1)
    found = [nodes.add("GatherND", node.input[0], rows), nodes.add("GatherND", node.input[1], *node.output)]
    return file.followed_by(nodes), node, [*found, *outputs]


def _check_tables(file: OnnxFile, node: onnx.NodeProto) -> None:
    """What a client looks up by the node's indices must be what the node saw, since that is served."""
    after = dependents(file.graph, node.output)
    tables = [info.name for info in file.graph.output if info.name not in after]
    values = file.run(file.noise(file.canvas), [*node.input[:2], *tables])
    seen = [values[name].transpose(0, *axes).ravel() for name in node.input[:2] for axes in ((1, 2), (2, 1))]
    for name in tables:
        if not any(np.array_equal(values[name].ravel(), each) for each in seen):
            raise NotUnderstoodError(
                f"returns the node's indices beside {original_name(name)!r}, which is not the node's boxes or scores"
            )


def _with_box_table(file: OnnxFile, rig: Rig) -> tuple[OnnxFile, str]:
    """Return the candidates' boxes [N,R,4] before anything was added to them for the node."""
    tables = [name for name in rig.others if rig.real[name].size == rig.images * rig.rows * 4]
    if rig.source_of(rig.boxes) in rig.roots or len(tables) != 1:
        return file, rig.boxes
    nodes, (table,) = NodeList("table"), tables
    if rig.real[table].shape[1:] == (4, rig.rows) != (4, 4):
        table = nodes.add("Transpose", table, perm=[0, 2, 1])
    boxes = nodes.add("Reshape", nodes.cast(table, FP32), nodes.add("Shape", rig.boxes))
    return file.followed_by(nodes), boxes


def _label_count(rig: Rig) -> int:
    source = rig.file.source
    if count := rig.label_count():
        return count
    if source.num_classes is None:
        check_ids_are_places(source.class_names)
    if not (count := source.num_classes or len(source.class_names or ())):
        raise rig.file.error(
            "its labels come from outside its NonMaxSuppression node: give their number with --num-classes"
        )
    if (highest := rig.real[rig.label_root or ""].max()) >= count:
        raise rig.file.error(f"{count} classes are named, but it gives the class id {highest:.0f}")
    return count


def _mapped(nodes: NodeList, boxes: str, box_map: np.ndarray) -> str:
    if (box_map[:4] != np.eye(4)).any():
        boxes = nodes.add("MatMul", boxes, nodes.constant(box_map[:4].astype(FP32)))
    if box_map[4].any():
        boxes = nodes.add("Add", boxes, nodes.constant(box_map[4].astype(FP32)))
    return nodes.add("Identity", boxes)


def _class_scores(nodes: NodeList, rig: Rig, classes: int, shift: int) -> str:
    """Return [N,C,R], with each score in the place of the label that the graph gives it."""
    scores = rig.scores
    if rig.label_root:
        labels = nodes.add("Reshape", nodes.cast(rig.label_root, np.int32), nodes.add("Shape", scores))
        own = nodes.add("Equal", labels, nodes.constant(np.arange(-shift, classes, dtype=np.int32)[:, None]))
        return nodes.add("Mul", scores, nodes.cast(own, FP32))
    return nodes.add("Concat", *[_nothing(nodes, scores)] * shift, scores, axis=1) if shift else scores


def _nothing(nodes: NodeList, scores: str) -> str:
    """A class of scores that pass no threshold."""
    first = nodes.add("Gather", scores, nodes.integers([0]), axis=1)
    return nodes.add("Expand", nodes.constant(np.float32(-np.inf)), nodes.add("Shape", first))


def _operator(
    file: OnnxFile, nodes: NodeList, corners: str, scores: str, classes: int, rig: Rig, overlap: Overlap
) -> Replacement:
    """All three pass `score > threshold` and suppress at `IoU > threshold`, as the node does."""
    if rig.label_root:
        to_centres = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1], [0, 0, 0, 0]])
        centred = nodes.add("Transpose", _mapped(nodes, corners, to_centres), perm=[0, 2, 1])
        inputs = [nodes.add("Concat", centred, scores, axis=1, output="prediction")]
        return Replacement(file.followed_by(nodes), "yolo_nms", inputs, {"agnostic": not overlap.labels_apart}, classes)
    if overlap.plus_one:
        scores = nodes.add("Concat", scores, _nothing(nodes, scores), axis=1)  # its background
        nodes.add("Identity", corners, output="boxes")
        flags = {"input_boxes_include_bg_cls": False, "output_classes_include_bg_cls": False}
        operator, parameters = "box_with_nms_limit", {"legacy_plus_one": True, "cls_agnostic_bbox_reg": True, **flags}
    else:
        nodes.add("Reshape", corners, nodes.integers([0, -1, 1, 4]), output="boxes")
        operator, parameters = "combined_nms", {"clip_boxes": False}
    nodes.add("Transpose", scores, perm=[0, 2, 1], output="scores")
    return Replacement(file.followed_by(nodes), operator, ["boxes", "scores"], parameters, classes)


def _for_any_label(
    file: OnnxFile, nodes: NodeList, corners: str, rig: Rig, shift: int, classes: int, overlap: Overlap
) -> Replacement:
    """Where the graph does not show its highest label, they stay values, so that none can be out of range."""
    column = nodes.add("Transpose", rig.scores, perm=[0, 2, 1])
    labels = nodes.add("Reshape", nodes.cast(rig.label_root or "", FP32), nodes.add("Shape", column))
    data = nodes.add("Concat", nodes.add("Add", labels, nodes.floats(shift)), column, corners, axis=2, output="data")
    add_row_numbers(nodes, data)
    inputs, parameters = [data, "valid_count", "indices"], {"force_suppress": not overlap.labels_apart}
    return Replacement(file.followed_by(nodes), "tvm_nms", inputs, parameters, classes + shift)


def _with_rule(new: Replacement, rule: _Rule) -> Replacement:
    score, iou, limit = rule.score_threshold, rule.iou_threshold, rule.limit
    parameters: dict[str, Any]
    if new.operator == "combined_nms":
        parameters = {"max_output_size_per_class": min(rule.per_class, limit), "max_total_size": limit}
        parameters |= {"iou_threshold": iou} | ({} if score is None else {"score_threshold": score})
    elif new.operator == "yolo_nms":
        parameters = {"conf_thres": max(score or 0.0, 0.0), "iou_thres": iou, "max_det": limit}
    elif new.operator == "tvm_nms":  # it also suppresses at the threshold, and not at all if that is 0
        above = max(float(np.nextafter(np.float32(iou), np.float32(2))), float(np.finfo(FP32).tiny))
        parameters = {"default_score_threshold": score or 0.0, "iou_threshold": min(above, 1), "max_output_size": limit}
    elif rule.per_class < limit:
        raise NotUnderstoodError("both enlarges the boxes and has a limit for each class below that for an image")
    else:
        parameters = {"score_thresh": score or 0.0, "nms": iou, "detections_per_im": limit}
    return new._replace(parameters={**new.parameters, **parameters})
