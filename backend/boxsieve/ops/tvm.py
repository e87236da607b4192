"""TVM's get_valid_counts, non_max_suppression and all_class_non_max_suppression."""

from typing import Literal, NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.core.job import (
    Column,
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
    Suppress,
)
from boxsieve.core.operand import DType, Operand, View
from boxsieve.core.rules import IouTest, Rules
from boxsieve.ops import checks
from boxsieve.ops.checks import expect_shape, flag, integer, number
from boxsieve.ops.onnx import SELECTED_INDICES, class_major_level
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, only, scalars, smaller, vectors

RULES = Rules(iou_test=IouTest.AT_LEAST, order_corners=True, zero_iou_disables=True)


class ValidCounts(NamedTuple):
    valid_count: Array  # [N] int32
    out_tensor: Array  # [N,R,E], padded with -1
    out_indices: Array  # [N,R] int32, padded with -1


class TvmIndices(NamedTuple):
    box_indices: Array  # [N,R] int32, padded with -1
    valid_box_count: Array  # [N,1] int32


class AllClassOnnx(NamedTuple):
    selected_indices: Array  # [NCR,3] int64: image, class, box; padded with 0
    num_total_detections: Array  # [1] int64


class AllClassTensorFlow(NamedTuple):
    selected_indices: Array  # [N,CR,2] int64: class, box; padded with 0
    selected_scores: Array  # [N,CR]
    num_total_detections: Array  # [N] int64


@operator("data")
def get_valid_counts(data: Array, score_threshold: float = 0.0, id_index: int = 0, score_index: int = 1) -> Job:
    """Move the valid rows of `data` [N,R,E] to the front, in their order. Never synchronises.

    A row is valid at `score > score_threshold` if its id is at least 0, or `id_index` is negative.
    """
    scores, ids = _scores_and_ids(data, score_index, id_index)
    images, rows, width = data.shape
    outputs = (
        scalars(Field.COUNT, DType.INT32),
        vectors(Field.EXTRAS, width, fill=-1),
        scalars(Field.ROW, DType.INT32, fill=-1),
    )
    return Job(
        images,
        (Level(rows, 1, scores),),
        RULES,
        Layout(ValidCounts, Placement.PADDED, rows, outputs, extras=data.view("nri")),
        select=Select(number("score_threshold", score_threshold), in_row_order=True, row_gate=ids),
        suppress=Suppress(Method.NONE),
    )


@operator("data", "valid_count", "indices")
def tvm_nms(
    data: Array,
    valid_count: Array,
    indices: Array,
    max_output_size: int = -1,
    iou_threshold: float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    return_indices: bool = True,
    invalid_to_bottom: bool = False,
) -> Job:
    """Run NMS on what `get_valid_counts` returns, as TVM does. Never synchronises.

    A kept row suppresses rows of its id, or with `force_suppress` of any, at `IoU >= iou_threshold`.
    Returns the kept rows' `indices` and their count. Without `return_indices` it returns the sorted rows
    [N,R,E] with -1 for each dropped one: in its place, or with `invalid_to_bottom` at the end.
    The padded form returns detections, with the id as class and the row's `indices` entry as index.
    """
    scores, ids = _scores_and_ids(data, score_index, id_index)
    images, rows, width = data.shape
    if width < 4:
        raise BadValueError("data", f"expected at least 4 columns, got {width}")
    boxes = data.narrow(2, integer("coord_start", coord_start, 0, width - 4), 4).view("nri")
    expect_shape(valid_count, "N", "N,1", name="valid_count", N=images)
    counts, check = checks.row_counts(valid_count, images, rows)
    expect_shape(indices, "N,R", name="indices", N=images, R=rows)
    wanted = integer("max_output_size", max_output_size)
    limit = wanted if wanted >= 0 else None
    candidates = checks.positive_or_none("top_k", top_k)
    packed = flag("invalid_to_bottom", invalid_to_bottom)
    if flag("return_indices", return_indices):
        outputs = (scalars(Field.EXTRAS, DType.INT32, fill=-1), vectors(Field.COUNT, 1, DType.INT32))
        layout = Layout(TvmIndices, Placement.PADDED, rows, outputs, extras=indices.view("nr"))
    else:
        placement = Placement.PADDED if packed else Placement.AT_RANK
        layout = Layout(only, placement, rows, (vectors(Field.EXTRAS, width, fill=-1),), extras=data.view("nri"))
    by_id = not flag("force_suppress", force_suppress) and ids is not None
    capacity = smaller(rows, candidates) if limit is None else limit
    padded = detections(capacity, classes=Field.CLASS if ids is None else Field.LABEL, indices=Field.EXTRAS)
    return Job(
        images,
        (Level(rows, 1, scores, boxes),),
        RULES,
        layout,
        padded._replace(extras=indices.view("nr")),
        Select(top_k=candidates, row_counts=counts),
        suppress=Suppress(
            iou_threshold=number("iou_threshold", iou_threshold),
            grouping=Grouping.LABEL if by_id else Grouping.ALL,
            labels=ids,
        ),
        limit=Limit(limit),
        value_checks=(check,),
    )


@operator("boxes", "scores")
def tvm_all_class_nms(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int = -1,
    iou_threshold: float = -1.0,
    score_threshold: float = -1.0,
    output_format: Literal["onnx", "tensorflow"] = "onnx",
) -> Job:
    """Run NMS per class on `boxes` [N,R,4] and `scores` [N,C,R], as TVM does. Never synchronises.

    A score passes at `> score_threshold`, and a kept box suppresses at `IoU >= iou_threshold`. A limit or an
    IoU threshold of 0 or less is none. Rows are by image, then class, then descending score.
    """
    level = class_major_level(boxes, scores)
    per_class = checks.positive_or_none("max_output_boxes_per_class", max_output_boxes_per_class)
    checks.choice("output_format", output_format, "onnx", "tensorflow")
    pairs = level.rows * level.classes
    if output_format == "onnx":
        layout = Layout(AllClassOnnx, Placement.PACKED, pairs, (SELECTED_INDICES, scalars(Field.TOTAL, DType.INT64)))
    else:
        indices = Output(DType.INT64, (2,), (Column(Field.CLASS), Column(Field.ROW)))
        outputs = (indices, scalars(Field.SCORE), scalars(Field.COUNT, DType.INT64))
        layout = Layout(AllClassTensorFlow, Placement.PADDED, pairs, outputs)
    return Job(
        scores.shape[0],
        (level,),
        RULES,
        layout._replace(by_class=True),
        detections(level.classes * smaller(level.rows, per_class)),
        Select(number("score_threshold", score_threshold)),
        suppress=Suppress(iou_threshold=number("iou_threshold", iou_threshold), grouping=Grouping.CLASS),
        limit=Limit(per_class=per_class),
    )


def _scores_and_ids(data: Operand, score_index: int, id_index: int) -> tuple[View, View | None]:
    expect_shape(data, "N,R,E", name="data")
    checks.expect_floats(data)
    last = data.shape[2] - 1
    scores = data.narrow(2, integer("score_index", score_index, 0, last), 1).view("nri")
    if integer("id_index", id_index) < 0:
        return scores, None
    return scores, data.narrow(2, integer("id_index", id_index, 0, last), 1).view("nri")
