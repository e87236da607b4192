"""TensorRT's EfficientNMS_TRT plugin."""

from collections.abc import Sequence

from boxsieve.core.engine import Array
from boxsieve.core.job import Coding, Decode, Grouping, Job, Level, Limit, Select, Suppress
from boxsieve.core.rules import IouTest, Rules, ScoreTest
from boxsieve.ops import checks
from boxsieve.ops.checks import expect_shape, flag, integer
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections

RULES = Rules(ScoreTest.AT_LEAST, IouTest.AT_LEAST, order_corners=True)
_CODINGS = ((Coding.AS_GIVEN, Coding.CORNER_OFFSETS), (Coding.CENTRE_SIZE, Coding.CENTRE_DELTAS))


@operator("boxes", "scores", "anchors")
def efficient_nms(
    boxes: Array,
    scores: Array,
    anchors: Array = None,
    *,
    score_threshold: float | Sequence[float] = 0.05,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: bool = False,
    box_coding: int = 0,
    class_agnostic: bool = False,
    max_output_boxes_per_class: int | None = None,
    pre_top_k: int | None = None,
) -> Job:
    """Return each image's best detections over all classes, as EfficientNMS does. Never synchronises.

    `boxes` is [N,R,4], [N,R,1,4] or [N,R,C,4]: corners, or with `box_coding=1` centre and size. With
    `anchors` [1 or N,R,4] they are deltas. `scores` is [N,R,C], and logits with `score_activation`.
    A score passes at `>= score_threshold`, which may be one value per class. A kept box suppresses at
    `IoU >= iou_threshold`. `pre_top_k` bounds an image's candidates. Output boxes are corners.
    """
    expect_shape(scores, "N,R,C", "N,R,C,1", name="scores")
    images, rows, classes = scores.shape[:3]
    expect_shape(boxes, "N,R,4", "N,R,1,4", "N,R,C,4", name="boxes", N=images, R=rows, C=classes)
    checks.expect_floats(boxes, scores)
    level = Level(
        rows, classes, scores.without_unit_axes(3).view("nrc"), boxes.view("nri" if boxes.ndim == 3 else "nrci")
    )
    if anchors is not None:
        expect_shape(anchors, "1,R,4", "N,R,4", "R,4", N=images, R=rows)
        level = level._replace(anchors=anchors.view("nri"[-anchors.ndim :]))
    logits, limit = flag("score_activation", score_activation), integer("max_output_boxes", max_output_boxes, 1)
    return Job(
        images,
        (level,),
        RULES._replace(score_test=ScoreTest.LOGIT_AT_LEAST) if logits else RULES,
        detections(limit),
        select=Select(
            checks.class_thresholds("score_threshold", score_threshold, classes, 0),
            skipped_class=integer("background_class", background_class, -1, classes - 1),
            top_k=_optional_limit("pre_top_k", pre_top_k),
        ),
        decode=Decode(coding=_CODINGS[integer("box_coding", box_coding, 0, 1)][anchors is not None]),
        suppress=Suppress(
            iou_threshold=checks.positive("iou_threshold", iou_threshold),
            grouping=Grouping.ALL if flag("class_agnostic", class_agnostic) else Grouping.CLASS,
        ),
        limit=Limit(limit, _optional_limit("max_output_boxes_per_class", max_output_boxes_per_class)),
    )


def _optional_limit(name: str, value: int | None) -> int | None:
    """Export wrappers write -1 for no limit."""
    return None if value is None or integer(name, value) < 0 else integer(name, value)
