"""The two padded forms that operators share: detections and proposals."""

from typing import NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.job import Column, Field, Layout, Output, Placement
from boxsieve.core.operand import DType


class Detections(NamedTuple):
    """Per image, by descending score. Rows past the count are 0, and their index is -1."""

    num_detections: Array  # [N,1] int32
    detection_boxes: Array  # [N,M,D]
    detection_scores: Array  # [N,M]
    detection_classes: Array  # [N,M] int32
    detection_indices: Array  # [N,M] int32: the source row


class Proposals(NamedTuple):
    """By descending score. Padded: [N,K,D], [N,K,1] and [N,1]. Otherwise [n,4], [n,1] and [N], images end to end."""

    rpn_rois: Array
    rpn_roi_probs: Array
    rpn_rois_num: Array  # int32


def scalars(field: Field, dtype: DType = DType.FLOAT32, *, shift: int = 0, fill: int = 0) -> Output:
    return Output(dtype, (), (Column(field, 1, shift),), fill)


def vectors(field: Field, width: int, dtype: DType = DType.FLOAT32, *, fill: int = 0) -> Output:
    return Output(dtype, (width,), (Column(field, width),), fill)


def only(array: Array) -> Array:
    """The result of an operator with one output."""
    return array


_COUNT = vectors(Field.COUNT, 1, DType.INT32)
_SCORES = scalars(Field.SCORE)


def detections(
    capacity: int, box_width: int = 4, *, classes: Field = Field.CLASS, class_shift: int = 0, indices: Field = Field.ROW
) -> Layout:
    outputs = (
        _COUNT,
        vectors(Field.BOX, box_width),
        _SCORES,
        scalars(classes, DType.INT32, shift=class_shift),
        scalars(indices, DType.INT32, fill=-1),
    )
    return Layout(Detections, Placement.PADDED, capacity, outputs)


def padded_proposals(capacity: int, box_width: int = 4) -> Layout:
    return Layout(
        Proposals, Placement.PADDED, capacity, (vectors(Field.BOX, box_width), vectors(Field.SCORE, 1), _COUNT)
    )


def trimmed_proposals(capacity: int, *, placeholder: bool) -> Layout:
    outputs = (vectors(Field.BOX, 4), vectors(Field.SCORE, 1), scalars(Field.COUNT, DType.INT32))
    return Layout(Proposals, Placement.TRIMMED, capacity, outputs, placeholder=placeholder)


def smaller(size: int, limit: int | None) -> int:
    """`min` without a comparison, which would pin a size that torch traces as dynamic."""
    if limit is None or limit >= 2**31:
        return size
    return size.__sym_min__(limit) if hasattr(size, "__sym_min__") else min(size, limit)
