"""TensorFlow's combined_non_max_suppression."""

import math
from typing import NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.job import Field, Grouping, Job, Layout, Level, Limit, Placement, Select, Suppress
from boxsieve.core.operand import DType
from boxsieve.core.rules import Rules
from boxsieve.ops.checks import expect_floats, expect_shape, flag, integer, number
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, scalars, smaller, vectors

RULES = Rules(order_corners=True)
_OUTPUTS = (vectors(Field.BOX, 4), scalars(Field.SCORE), scalars(Field.CLASS), scalars(Field.COUNT, DType.INT32))


class CombinedDetections(NamedTuple):
    """By descending score, padded with 0."""

    nmsed_boxes: Array  # [N,M,4]
    nmsed_scores: Array  # [N,M]
    nmsed_classes: Array  # [N,M] float32
    valid_detections: Array  # [N] int32


@operator("boxes", "scores")
def combined_nms(
    boxes: Array,
    scores: Array,
    max_output_size_per_class: int,
    max_total_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> Job:
    """Run NMS per class and merge the classes by score, as TensorFlow does. Never synchronises.

    `boxes` is [N,R,1 or C,4] and `scores` [N,R,C]. A score passes at `> score_threshold`, and a kept box
    suppresses at `IoU > iou_threshold`. `clip_boxes` clips the output to [0, 1].
    """
    expect_shape(scores, "N,R,C", name="scores")
    images, rows, classes = scores.shape
    expect_shape(boxes, "N,R,1,4", "N,R,C,4", name="boxes", N=images, R=rows, C=classes)
    expect_floats(boxes, scores)
    per_class = integer("max_output_size_per_class", max_output_size_per_class, 1)
    limit = integer("max_total_size", max_total_size, 1)
    capacity = smaller(per_class * classes, limit) if flag("pad_per_class", pad_per_class) else limit
    return Job(
        images,
        (Level(rows, classes, scores.view("nrc"), boxes.view("nrci")),),
        RULES,
        Layout(CombinedDetections, Placement.PADDED, capacity, _OUTPUTS),
        detections(capacity),
        Select(number("score_threshold", score_threshold)),
        suppress=Suppress(iou_threshold=number("iou_threshold", iou_threshold, 0, 1), grouping=Grouping.CLASS),
        limit=Limit(limit, per_class),
        clip_to_unit=flag("clip_boxes", clip_boxes),
    )
