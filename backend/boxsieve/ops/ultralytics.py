"""The NMS of Ultralytics' YOLO models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.core.job import Coding, Decode, Field, Grouping, Job, Level, Limit, Method, Select, Shape, Suppress
from boxsieve.core.metric import Metric
from boxsieve.core.rules import Rules
from boxsieve.ops import checks
from boxsieve.ops.checks import expect_shape, flag, integer
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, vectors
from boxsieve.ops.torchvision import RULES


class YoloDetections(NamedTuple):
    """Detections, each with its mask or keypoint channels."""

    num_detections: Array
    detection_boxes: Array
    detection_scores: Array
    detection_classes: Array
    detection_indices: Array
    detection_extras: Array  # [N,M,E]


@operator("prediction")
def yolo_nms(
    prediction: Array,
    *,
    conf_thres: float | Sequence[float] = 0.25,
    iou_thres: float = 0.45,
    classes: Sequence[int] | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int | None = None,
    objectness: bool = False,
    rotated: bool = False,
) -> Job:
    """Return detections from a YOLO head, as Ultralytics does. Never synchronises.

    `prediction` is [N,4+C+E,R]: centre and size, `nc` class scores (all the rest if None) and extra
    channels. With `objectness` it is [N,R,5+C+E], and channel 4 multiplies the scores. A box stands under
    its best class only, unless `multi_label`, and only if that is among `classes`. A score passes at
    `> conf_thres`, which may be one value per class. A kept box suppresses at `IoU > iou_thres`.

    With `rotated`, one more channel comes last: the angle, in clockwise radians. It counts as neither a class nor
    an extra, and boxes are returned as (cx, cy, w, h, angle). Any better box then suppresses, kept or not (Fast
    NMS), at `ProbIoU > iou_thres`.
    """
    weighted, angles = flag("objectness", objectness), int(flag("rotated", rotated))
    pattern, axis, first_class = ("N,R,5+C+E{}", 2, 5) if weighted else ("N,4+C+E{},R", 1, 4)
    pattern = pattern.format("+1" * angles)
    expect_shape(prediction, pattern, name="prediction")
    checks.expect_floats(prediction)
    rest = prediction.shape[axis] - first_class - angles
    if rest < 1:
        raise BadValueError(
            "prediction", f"expected shape [{pattern}] with at least one class, got {list(prediction.shape)}"
        )
    count = (nc is not None and integer("nc", nc, 0, rest)) or rest  # Ultralytics writes 0 for all
    if classes is not None:
        listed = classes if isinstance(classes, tuple) else (classes,)
        classes = tuple(integer("classes", each, 0, count - 1) for each in listed)
    by_class, by_item = ("nrc", "nri") if weighted else ("ncr", "nir")
    scores, boxes = prediction.narrow(axis, first_class, count), prediction.narrow(axis, 0, 4)
    limit = integer("max_det", max_det, 1)
    extras = prediction.narrow(axis, first_class + count, rest - count)
    layout = detections(limit, 4 + angles)._replace(extras=extras.view(by_item))
    level = Level(prediction.shape[3 - axis], count, scores.view(by_class), boxes.view(by_item))
    rules, decode, suppress = RULES, Decode(coding=Coding.CENTRE_SIZE), Suppress()
    if angles:
        level = level._replace(anchors=prediction.narrow(axis, first_class + rest, 1).view(by_item))
        rules, decode = Rules(), Decode(Shape.ROTATED, Coding.ANGLE_APART, angle_to_degrees=-180 / math.pi)
        suppress = Suppress(Method.FAST, metric=Metric.PROB_IOU)
    return Job(
        prediction.shape[0],
        (level,),
        rules,
        layout._replace(result=YoloDetections, outputs=(*layout.outputs, vectors(Field.EXTRAS, rest - count))),
        select=Select(
            checks.class_thresholds("conf_thres", conf_thres, count, 0, 1),
            classes,
            best_class_only=not flag("multi_label", multi_label),
            row_weights=prediction.narrow(axis, 4, 1).view(by_item) if weighted else None,
        ),
        decode=decode,
        suppress=suppress._replace(
            iou_threshold=checks.number("iou_thres", iou_thres, 0, 1),
            grouping=Grouping.ALL if flag("agnostic", agnostic) else Grouping.CLASS,
        ),
        limit=Limit(limit),
    )
