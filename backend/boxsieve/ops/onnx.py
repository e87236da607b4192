"""ONNX's NonMaxSuppression, as ONNX Runtime computes it."""

from boxsieve.core.engine import Array
from boxsieve.core.job import (
    Coding,
    Column,
    Decode,
    Field,
    Grouping,
    Job,
    Layout,
    Level,
    Limit,
    Output,
    Placement,
    Select,
    Suppress,
)
from boxsieve.core.operand import DType, Operand
from boxsieve.core.rules import Rules
from boxsieve.ops.checks import expect_floats, expect_shape, integer, number
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, only, smaller

SELECTED_INDICES = Output(DType.INT64, (3,), (Column(Field.IMAGE), Column(Field.CLASS), Column(Field.ROW)))


@operator("boxes", "scores")
def onnx_nms(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    center_point_box: int = 0,
) -> Job:
    """Return int64 rows (image, class, box), by image, then class, then descending score.

    `boxes` is [N,R,4], as any two opposite corners or with `center_point_box` as centre and size, and
    `scores` [N,C,R]. A score passes at `> score_threshold`, and a kept box suppresses at
    `IoU > iou_threshold`. As in ONNX, the default limit of 0 selects nothing.
    Only the padded form, which returns detections, does not synchronise.
    """
    level = class_major_level(boxes, scores)
    per_class = max(integer("max_output_boxes_per_class", max_output_boxes_per_class), 0)
    centred = integer("center_point_box", center_point_box, 0, 1)
    capacity = level.classes * smaller(level.rows, per_class)
    return Job(
        scores.shape[0],
        (level,),
        Rules(order_corners=not centred),
        Layout(only, Placement.TRIMMED, capacity, (SELECTED_INDICES,), by_class=True),
        detections(capacity),
        Select(None if score_threshold is None else number("score_threshold", score_threshold)),
        Decode(coding=Coding.CENTRE_SIZE if centred else Coding.AS_GIVEN),
        Suppress(iou_threshold=number("iou_threshold", iou_threshold, 0, 1), grouping=Grouping.CLASS),
        Limit(per_class=per_class),
    )


def class_major_level(boxes: Operand, scores: Operand) -> Level:
    expect_shape(boxes, "N,R,4", name="boxes")
    expect_shape(scores, "N,C,R", name="scores", N=boxes.shape[0], R=boxes.shape[1])
    expect_floats(boxes, scores)
    return Level(boxes.shape[1], scores.shape[1], scores.view("ncr"), boxes.view("nri"))
