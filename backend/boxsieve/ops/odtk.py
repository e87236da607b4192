"""The RetinaNetNMS plugins of NVIDIA's Object Detection Toolkit."""

from typing import NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.job import Decode, Field, Grouping, Job, Layout, Level, Limit, Placement, Select, Shape, Suppress
from boxsieve.core.operand import Operand
from boxsieve.core.rules import Rules
from boxsieve.ops.checks import expect_floats, expect_shape, flag, integer, positive
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, scalars, vectors

RULES = Rules(plus_one=True, truncate_labels=True)


class RetinaNetDetections(NamedTuple):
    """By descending score. Rows past the last positive score are 0."""

    scores: Array  # [N,M]
    boxes: Array  # [N,4M], or [N,6M] if rotated
    classes: Array  # [N,M] float32


@operator("scores", "boxes", "classes")
def retinanet_nms(
    scores: Array, boxes: Array, classes: Array, *, nms_thresh: float, detections_per_im: int, rotated: bool = False
) -> Job:
    """Run NMS on boxes that each have one class, as ODTK does. Never synchronises.

    `scores` and `classes` are [N,R]. `boxes` is [N,4R] (x1, y1, x2, y2), or if `rotated` [N,6R] with the
    sine and cosine. A score passes above 0, and a kept box suppresses at `IoU > nms_thresh`; upright
    sizes count +1. The padded form gives a rotated box as (cx, cy, w, h, counter-clockwise degrees).
    """
    width = 6 if flag("rotated", rotated) else 4
    scores = _matrix(scores, "scores", "N,R")
    images, rows = scores.shape
    boxes = _matrix(boxes, "boxes", f"N,{width}R", N=images, R=rows)
    classes = _matrix(classes, "classes", "N,R", N=images, R=rows)
    expect_floats(scores, boxes)
    limit, box_view = integer("detections_per_im", detections_per_im, 1), boxes.split(1, rows, width).view("nri")
    outputs = (scalars(Field.SCORE), vectors(Field.EXTRAS, width)._replace(flat=True), scalars(Field.LABEL))
    return Job(
        images,
        (Level(rows, 1, scores.view("nr"), box_view),),
        RULES,
        Layout(RetinaNetDetections, Placement.PADDED, limit, outputs, extras=box_view),
        detections(limit, 5 if rotated else 4, classes=Field.LABEL),
        Select(0.0),
        Decode(Shape.TURNED_CORNERS if rotated else Shape.UPRIGHT),
        Suppress(iou_threshold=positive("nms_thresh", nms_thresh), grouping=Grouping.LABEL, labels=classes.view("nr")),
        Limit(limit),
    )


def _matrix(operand: Operand, name: str, pattern: str, **known: int) -> Operand:
    """TensorRT networks pad shapes with trailing axes of size 1."""
    operand = operand and operand.without_unit_axes(2)
    expect_shape(operand, pattern, name=name, **known)
    return operand
