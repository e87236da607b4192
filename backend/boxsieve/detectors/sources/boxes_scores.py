"""Heads with one output of boxes and one of class scores."""

import numpy as np

from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.sources.head import HEAD_FLAGS, NEVER, Head, HeadLayout, Outputs
from boxsieve.detectors.sources.onnx_file import original_name


def _pairs(outputs: Outputs) -> list[tuple[Tensor, Tensor]]:
    if len(outputs.tensors) != 2:
        return []
    return [
        (boxes, scores)
        for boxes, scores in (outputs.tensors, outputs.tensors[::-1])
        if len(scores.dims) == 2
        and any(boxes.dims in ((b, 4), (b, 1, 4), (b, c, 4)) for b, c in (scores.dims, scores.dims[::-1]))
    ]


def _read(outputs: Outputs) -> Head:
    source, pairs = outputs.source, _pairs(outputs)
    own_flags = ("boxes_output", "box_format", "background_class", "multi_label")
    source.allow_only([*HEAD_FLAGS, *own_flags], "boxes and scores")
    if source.boxes_output is not None:
        pairs = [pair for pair in pairs if original_name(pair[0].name) == source.boxes_output]
    if len(pairs) != 1:
        raise outputs.misfit("name the output that holds the boxes with --boxes-output")
    boxes, scores = pairs[0]
    rows = boxes.dims[0]
    classes = scores.dims[1] if scores.dims[0] == rows else scores.dims[0]
    if rows == classes and source.layout is None:
        raise outputs.misfit("the scores could be [N,B,C] or [N,C,B]: for the first, pass --layout boxes-scores")
    if (stated := outputs.stated_classes(classes)) not in (None, classes):
        raise outputs.misfit(f"{stated} classes are named, but {original_name(scores.name)!r} has {classes}")
    if source.box_format is None:
        raise outputs.misfit("say what a box's four numbers are with --box-format xyxy, yxyx or cxcywh")
    if (source.background_class or 0) >= classes:
        raise outputs.misfit(f"--background-class: expected less than {classes}, got {source.background_class}")
    outputs.check_values(outputs.samples[boxes.name], outputs.samples[scores.name])

    nodes, box_dims = NodeList("head"), (rows, 4) if boxes.dims == (rows, 1, 4) else boxes.dims
    value = nodes.add("Reshape", boxes.name, nodes.integers([0, -1, *box_dims[1:]]))
    if source.box_format == "yxyx":
        value = nodes.add("Gather", value, nodes.integers([1, 0, 3, 2]), axis=len(box_dims))
    nodes.cast(value, np.float32, output="boxes")
    value = scores.name if scores.dims[0] == rows else nodes.add("Transpose", scores.name, perm=[0, 2, 1])
    raw_scores = nodes.cast(value, np.float32)
    nodes.add("Identity", _class_scores(outputs, nodes, raw_scores, classes), output="scores")
    parameters = {
        "box_coding": int(source.box_format == "cxcywh"),
        "score_activation": source.score_format == "logits",
        "background_class": -1 if source.background_class is None else source.background_class,
        **({"class_agnostic": True} if source.agnostic else {}),
        **source.nms_parameters("score_threshold", "iou_threshold", "max_output_boxes"),
    }
    input_dims = {"boxes": [-1, -1, 4]} if len(box_dims) == 3 else None
    return Head(nodes, "efficient_nms", ["boxes", "scores"], parameters, classes, input_dims, raw_scores=raw_scores)


def _class_scores(outputs: Outputs, nodes: NodeList, scores: str, classes: int) -> str:
    """Return scores [N,B,C] in which a pair of a box and a class that must not be detected has `NEVER`."""
    source, ids = outputs.source, np.arange(classes)

    def keeping(wanted: str, values: str) -> str:
        return nodes.add("Where", wanted, values, nodes.floats(NEVER))

    if source.score_format == "softmax":
        if classes == 1:
            raise outputs.misfit("a softmax over one class is always 1: pass --score-format logits or probabilities")
        scores = nodes.add("Softmax", scores, axis=2)
        if source.no_nms and not source.multi_label:  # DETR's rule: a box stands under its best class only
            objects = keeping(nodes.constant(ids != source.background_class), scores)
            best = nodes.add("ArgMax", objects, axis=2, keepdims=1)
            scores = keeping(nodes.add("Equal", best, nodes.integers(range(classes))), scores)
    if chosen := outputs.chosen_classes(classes):
        scores = keeping(nodes.constant(np.isin(ids, chosen)), scores)
    return scores


BOXES_SCORES = HeadLayout(
    "boxes [N,B,4] or [N,B,C,4], and scores [N,B,C] or [N,C,B], with --box-format",
    lambda outputs: bool(_pairs(outputs)),
    _read,
    needs_flag=False,
)
