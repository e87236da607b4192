"""torchvision's region proposals and its `nms` and `batched_nms`, and the latter for rotated boxes."""

import math
from collections.abc import Sequence
from typing import Literal

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.core.job import (
    Clip,
    Coding,
    Decode,
    Field,
    Grouping,
    Job,
    Layout,
    Level,
    Limit,
    Placement,
    Select,
    Shape,
    Suppress,
)
from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType, Operand
from boxsieve.core.rules import IouTest, Rules, ScoreTest
from boxsieve.ops.checks import (
    choice,
    expect_floats,
    expect_shape,
    flag,
    image_sizes,
    integer,
    number,
    numbers,
    positive,
)
from boxsieve.ops.feature_maps import head_level, with_anchors
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, only, padded_proposals, scalars, smaller, trimmed_proposals

RULES = Rules(iou_test=IouTest.ABOVE_FLOAT64)
_METRICS = {"iou": Metric.IOU, "ios": Metric.IOS}
_KEPT_INDICES = (scalars(Field.ROW, DType.INT64),)


@operator("im_shape", per_level=("scores", "bbox_deltas", "anchors"))
def generate_fpn_proposals(
    scores: Sequence[Array],
    bbox_deltas: Sequence[Array],
    im_shape: Array,
    anchors: Sequence[Array],
    *,
    pre_nms_top_n: int = 1000,
    post_nms_top_n: int = 1000,
    nms_thresh: float = 0.7,
    min_size: float = 1e-3,
    score_thresh: float = 0.0,
    anchor_strides: Sequence[Sequence[float]] | None = None,
) -> Job:
    """Propose regions from a feature pyramid, as torchvision's RPN does.

    Each level has logits [N,A,H,W], deltas [N,4A,H,W] and anchors [H,W,A,4] or [H*W*A,4]; with
    `anchor_strides`, an (x, y) per level, anchors are one cell's [A,4]. `im_shape` is [N,2] (height, width).
    `pre_nms_top_n` and NMS, which suppresses at `IoU > nms_thresh`, apply within each level.

    Returns the image's best proposals by descending sigmoid. Only the padded form does not synchronise.
    """
    if not scores:
        raise BadValueError("scores", "expected at least one level, got none")
    for name, values in (
        ("bbox_deltas", bbox_deltas),
        ("anchors", anchors),
        ("anchor_strides", anchor_strides or scores),
    ):
        if not isinstance(values, Sequence) or len(values) != len(scores):
            got = len(values) if isinstance(values, Sequence) else repr(values)
            raise BadValueError(name, f"expected one entry for each of {len(scores)} levels, got {got}")
    expect_shape(scores[0], "N,A,H,W")
    images, levels = scores[0].shape[0], []
    for index, level_scores in enumerate(scores):
        strides = numbers("anchor_strides", anchor_strides[index], 2, positive) if anchor_strides else None
        level = head_level(level_scores, bbox_deltas[index], N=images)
        levels.append(with_anchors(level, level_scores, anchors[index], strides))
    expect_shape(im_shape, "N,2", name="im_shape", N=images)
    limit = integer("post_nms_top_n", post_nms_top_n, 1)
    return Job(
        images,
        tuple(levels),
        RULES._replace(score_test=ScoreTest.SIGMOID_AT_LEAST),
        trimmed_proposals(smaller(sum(level.rows * level.classes for level in levels), limit), placeholder=False),
        padded_proposals(limit),
        Select(number("score_thresh", score_thresh), top_k=integer("pre_nms_top_n", pre_nms_top_n, 1)),
        Decode(
            coding=Coding.DELTAS, clip=Clip.EXACT, image_info=im_shape.view("ni"), min_size=number("min_size", min_size)
        ),
        Suppress(iou_threshold=number("nms_thresh", nms_thresh)),
        Limit(limit),
        value_checks=(image_sizes(im_shape),),
    )


@operator("boxes", "scores", box_list=True)
def nms(boxes: Array, scores: Array, iou_threshold: float, *, metric: Literal["iou", "ios"] = "iou") -> Job:
    """Return the int64 indices of the kept `boxes` [R,4] (x1, y1, x2, y2), by descending `scores` [R].

    A kept box suppresses at `IoU > iou_threshold`. With `metric="ios"`, the intersection is divided by the
    smaller box's area in place of the union. Only the padded form does not synchronise.
    """
    return _kept_indices(boxes, scores, None, iou_threshold, Decode(), _upright_metric(metric))


@operator("boxes", "scores", "idxs", box_list=True)
def batched_nms(
    boxes: Array, scores: Array, idxs: Array, iou_threshold: float, *, metric: Literal["iou", "ios"] = "iou"
) -> Job:
    """As `nms`, but only boxes with equal `idxs` [R] suppress each other."""
    expect_shape(idxs, "R", name="idxs")
    return _kept_indices(boxes, scores, idxs, iou_threshold, Decode(), _upright_metric(metric))


@operator("boxes", "scores", "idxs", box_list=True)
def nms_rotated(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    idxs: Array = None,
    *,
    unit: Literal["degrees", "radians"],
    clockwise: bool,
) -> Job:
    """As `batched_nms`, for `boxes` [R,5] (cx, cy, w, h, angle).

    `clockwise` says which way a positive angle turns a box on an image whose y axis points down.
    """
    choice("unit", unit, "degrees", "radians")
    to_degrees = (1.0 if unit == "degrees" else 180 / math.pi) * (-1 if flag("clockwise", clockwise) else 1)
    decode = Decode(Shape.ROTATED, angle_to_degrees=to_degrees)
    return _kept_indices(boxes, scores, idxs, iou_threshold, decode, Metric.ROTATED_IOU)


def _upright_metric(name: str) -> Metric:
    choice("metric", name, *_METRICS)
    return _METRICS[name]


def _kept_indices(
    boxes: Operand, scores: Operand, idxs: Operand | None, threshold: float, decode: Decode, metric: Metric
) -> Job:
    width = 4 if decode.shape is Shape.UPRIGHT else 5
    if boxes is not None and boxes.ndim == 1 and boxes.shape[0] == 0:  # what an empty list of boxes becomes
        boxes = boxes.split(0, 0, width)
    expect_shape(boxes, f"R,{width}", name="boxes")
    rows = boxes.shape[0]
    expect_shape(scores, "R", name="scores", R=rows)
    expect_floats(boxes, scores)
    suppress = Suppress(iou_threshold=number("iou_threshold", threshold), metric=metric)
    if idxs is not None:
        expect_shape(idxs, "R", R=rows)
        suppress = suppress._replace(grouping=Grouping.LABEL, labels=idxs.view("r"))
    return Job(
        1,
        (Level(rows, 1, scores.view("r"), boxes.view("ri")),),
        RULES,
        Layout(only, Placement.TRIMMED, rows, _KEPT_INDICES),
        detections(rows, width, classes=Field.CLASS if idxs is None else Field.LABEL),
        decode=decode,
        suppress=suppress,
    )
