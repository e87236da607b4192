"""Caffe2's BoxWithNMSLimit."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.core.job import (
    Column,
    Decode,
    Field,
    Grouping,
    Job,
    Layout,
    Level,
    Limit,
    Method,
    Output,
    Placement,
    Select,
    Shape,
    Suppress,
)
from boxsieve.core.operand import DType, Operand
from boxsieve.core.rules import IouTest, Rules
from boxsieve.ops import checks
from boxsieve.ops.checks import ValueCheck, expect_shape, flag, number
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, scalars, vectors

RULES = Rules(iou_test=IouTest.NOT_AT_MOST, ties_by_class=True)
_SOFT_METHODS = {"linear": Method.SOFT_LINEAR, "gaussian": Method.SOFT_GAUSSIAN}


class BoxesWithNmsLimit(NamedTuple):
    """By image, then class, then pick order."""

    scores: Array  # [n]
    boxes: Array  # [n,D]
    classes: Array  # [n] float32
    batch_splits: Array  # [N] float32
    keeps: Array  # [n] int32: the row within its image
    keeps_size: Array  # [N,C] int32


@operator("scores", "boxes", "batch_splits", "num_rois")
def box_with_nms_limit(
    scores: Array,
    boxes: Array,
    batch_splits: Array = None,
    score_thresh: float | Sequence[float] = 0.05,
    nms: float = 0.3,
    detections_per_im: int = 100,
    soft_nms_enabled: bool = False,
    soft_nms_method: Literal["linear", "gaussian"] = "linear",
    soft_nms_sigma: float = 0.5,
    soft_nms_min_score_thres: float = 0.001,
    rotated: bool = False,
    cls_agnostic_bbox_reg: bool = False,
    input_boxes_include_bg_cls: bool = True,
    output_classes_include_bg_cls: bool = True,
    legacy_plus_one: bool = True,
    *,
    num_rois: Array = None,
) -> Job:
    """Run hard or soft NMS per class and keep each image's best, as Caffe2 does.

    `scores` is [R,C] with a background column: the first, or without `input_boxes_include_bg_cls` the last.
    `boxes` holds a box per class in each row, or one for all. `batch_splits` [N] gives each image's rows.
    Or both are batch-first, [N,R,...], and `num_rois` [N] says how many rows are real.
    A score passes at `> score_thresh`, which may be one value per column. A box survives at `IoU <= nms`.

    Only the padded form, which returns detections, does not synchronise.
    """
    expect_shape(scores, "R,C", "N,R,C", "R,C,1,1", name="scores")
    batch_first = scores.ndim == 3
    scores = scores if batch_first else scores.without_unit_axes(2).unsqueeze()
    images, rows, classes = scores.shape
    if classes == 0:
        raise BadValueError("scores", "expected at least the background column, got no columns")
    background_first = flag("input_boxes_include_bg_cls", input_boxes_include_bg_cls)
    width = 5 if flag("rotated", rotated) else 4
    per_row = 1 if flag("cls_agnostic_bbox_reg", cls_agnostic_bbox_reg) else classes - (not background_first)
    patterns = (f"N,R,{width}K",) if batch_first else (f"R,{width}K", f"R,{width}K,1,1")
    expect_shape(boxes, *patterns, name="boxes", N=images, R=rows, K=per_row)
    boxes = boxes if batch_first else boxes.without_unit_axes(2).unsqueeze()
    checks.expect_floats(scores, boxes)

    threshold = checks.class_thresholds("score_thresh", score_thresh, classes)
    select = Select(threshold, skipped_class=0 if background_first else classes - 1)
    value_checks: tuple[ValueCheck, ...] = ()
    if batch_splits is not None:
        if batch_first or num_rois is not None:
            raise BadValueError("batch_splits", "expected scores of shape [R,C] and no num_rois beside it")
        expect_shape(batch_splits, "N")
        images, value_checks = batch_splits.shape[0], (_splits_check(batch_splits, rows),)
        select = select._replace(row_counts=batch_splits.view("n"), rows_end_to_end=True)
    elif num_rois is not None:
        counts, check = checks.row_counts(num_rois, images, rows)
        select, value_checks = select._replace(row_counts=counts), (check,)

    checks.choice("soft_nms_method", soft_nms_method, *_SOFT_METHODS)
    soft = flag("soft_nms_enabled", soft_nms_enabled)
    limit = checks.positive_or_none("detections_per_im", detections_per_im)
    column_to_class = int(not background_first)
    shift = column_to_class - (not flag("output_classes_include_bg_cls", output_classes_include_bg_cls))
    outputs = (
        scalars(Field.SCORE),
        vectors(Field.BOX, width),
        scalars(Field.CLASS, shift=shift),
        scalars(Field.COUNT),
        scalars(Field.ROW, DType.INT32),
        Output(DType.INT32, (classes,), (Column(Field.CLASS_COUNTS, classes, column_to_class),)),
    )
    return Job(
        images,
        (Level(rows, classes, scores.view("nrc"), boxes.split(2, per_row, width).view("nrci")),),
        RULES._replace(plus_one=flag("legacy_plus_one", legacy_plus_one)),
        Layout(BoxesWithNmsLimit, Placement.TRIMMED, rows * classes, outputs, by_class=True),
        detections(limit or rows * (classes - 1), width, class_shift=shift),
        select,
        Decode(Shape.ROTATED if rotated else Shape.UPRIGHT),
        Suppress(
            _SOFT_METHODS[soft_nms_method] if soft else Method.GREEDY,
            number("nms", nms),
            Grouping.CLASS,
            sigma=(checks.positive if soft and soft_nms_method == "gaussian" else number)(
                "soft_nms_sigma", soft_nms_sigma
            ),
            min_score=number("soft_nms_min_score_thres", soft_nms_min_score_thres),
        ),
        Limit(limit),
        value_checks=value_checks,
    )


def _splits_check(batch_splits: Operand, rows: int) -> ValueCheck:
    def check(values: np.ndarray) -> None:
        splits = values.tolist()
        if sum(splits) != rows or any(split < 0 or split % 1 for split in splits):
            raise BadValueError("batch_splits", f"expected whole numbers that add up to the {rows} rows, got {values}")

    return batch_splits, check
