"""Caffe2's GenerateProposals and BBoxTransform, which share their decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.core.job import (
    Clip,
    Coding,
    Column,
    Decode,
    Field,
    Job,
    Layout,
    Level,
    Limit,
    Output,
    Placement,
    Select,
    Shape,
    Suppress,
)
from boxsieve.core.operand import DType, Operand
from boxsieve.core.rules import IouTest, Rules, to_float32
from boxsieve.ops import checks
from boxsieve.ops.checks import ValueCheck, expect_shape, flag, image_sizes, number
from boxsieve.ops.feature_maps import head_level, with_anchors
from boxsieve.ops.operator import operator
from boxsieve.ops.results import padded_proposals, scalars, smaller

RULES = Rules(iou_test=IouTest.NOT_AT_MOST)


class Caffe2Proposals(NamedTuple):
    rois: Array  # [n,1+D]: the image index, then the box
    rois_probs: Array  # [n]


class TransformedBoxes(NamedTuple):
    box_out: Array  # the shape of `deltas`
    roi_batch_splits: Array  # [N] float32


@operator("scores", "bbox_deltas", "im_info", "anchors")
def caffe2_generate_proposals(
    scores: Array,
    bbox_deltas: Array,
    im_info: Array,
    anchors: Array,
    spatial_scale: float = 1 / 16,
    pre_nms_topN: int = 6000,
    post_nms_topN: int = 300,
    nms_thresh: float = 0.7,
    min_size: float = 16.0,
    angle_bound_on: bool = True,
    angle_bound_lo: int = -90,
    angle_bound_hi: int = 90,
    clip_angle_thresh: float = 1.0,
    legacy_plus_one: bool = True,
) -> Job:
    """Decode, clip and suppress the best anchors of each image, as Caffe2 does.

    `scores` is [N,A,H,W], `bbox_deltas` [N,DA,H,W], `im_info` [N,3] (height, width, scale) and `anchors`
    one cell's [A,D]; D = 5 means rotated boxes. A box survives at `IoU <= nms_thresh`.

    Returns rows by image, then descending score. Only the padded form does not synchronise.
    """
    expect_shape(anchors, "A,4", "A,5", "N,A,4", "N,A,5", name="anchors")
    width = 5 if anchors.shape[-1] == 5 else 4
    stride = to_float32(1 / to_float32(checks.positive("spatial_scale", spatial_scale)))
    level = with_anchors(head_level(scores, bbox_deltas, width), scores, anchors, (stride, stride), width)
    expect_shape(im_info, "N,3", name="im_info", N=scores.shape[0])
    top_k = checks.positive_or_none("pre_nms_topN", pre_nms_topN)
    limit = checks.positive_or_none("post_nms_topN", post_nms_topN)
    candidates = smaller(level.rows * level.classes, top_k)
    rois = Output(DType.FLOAT32, (1 + width,), (Column(Field.IMAGE), Column(Field.BOX, width)))
    decode = _decode(width, im_info, angle_bound_on, angle_bound_lo, angle_bound_hi, clip_angle_thresh)
    return Job(
        scores.shape[0],
        (level,),
        RULES._replace(plus_one=flag("legacy_plus_one", legacy_plus_one)),
        Layout(Caffe2Proposals, Placement.TRIMMED, candidates, (rois, scalars(Field.SCORE))),
        padded_proposals(limit or candidates, width),
        Select(top_k=top_k),
        decode._replace(clip=Clip.TRUNCATED, min_size=number("min_size", min_size)),
        Suppress(iou_threshold=number("nms_thresh", nms_thresh)),
        Limit(limit),
        value_checks=(image_sizes(im_info),),
    )


@operator("rois", "deltas", "im_info")
def bbox_transform(
    rois: Array,
    deltas: Array,
    im_info: Array,
    weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    apply_scale: bool = True,
    rotated: bool = False,
    angle_bound_on: bool = True,
    angle_bound_lo: int = -90,
    angle_bound_hi: int = 90,
    clip_angle_thresh: float = 1.0,
    legacy_plus_one: bool = True,
) -> Job:
    """Apply each class's `deltas` [R,KD] to `rois` and clip the boxes, as Caffe2 does. Never synchronises.

    `rois` is [R,D] for one image, or [R,1+D] with an ascending image index in front. Or both are
    batch-first, [N,R,...]. `im_info` is [N,3] (height, width, scale).
    """
    width = 5 if flag("rotated", rotated) else 4
    pattern = expect_shape(rois, f"R,{width}", f"R,{width + 1}", f"N,R,{width}", name="rois")
    batch_first, indexed = rois.ndim == 3, pattern == f"R,{width + 1}"
    rois = rois if batch_first else rois.unsqueeze()
    images, rows, _ = rois.shape
    expect_shape(deltas, f"N,R,{width}K" if batch_first else f"R,{width}K", name="deltas", N=images, R=rows)
    if deltas.shape[-1] % width:
        raise BadValueError("deltas", f"expected a multiple of {width} columns, got {deltas.shape[-1]}")
    checks.expect_floats(rois, deltas)
    expect_shape(im_info, "N,3", name="im_info", **({} if indexed else {"N": images}))
    entries, classes = im_info.shape[0], deltas.shape[-1] // width
    if entries == 0 and indexed:
        raise BadValueError("im_info", "expected at least one image, got none")
    outputs = (
        Output(DType.FLOAT32, deltas.shape, (Column(Field.BOX, width),)),
        Output(DType.FLOAT32, (entries,), (Column(Field.COUNT, entries),)),
    )
    boxes = (deltas if batch_first else deltas.unsqueeze()).split(2, classes, width).view("nrci")
    decode = _decode(width, im_info, angle_bound_on, angle_bound_lo, angle_bound_hi, clip_angle_thresh)
    return Job(
        images,
        (Level(rows, classes, boxes=boxes, anchors=rois.narrow(2, int(indexed), width).view("nri")),),
        RULES._replace(plus_one=flag("legacy_plus_one", legacy_plus_one)),
        Layout(TransformedBoxes, Placement.EVERY_BOX, rows * classes, outputs),
        decode=decode._replace(
            clip=Clip.UNSCALED,
            weights=checks.numbers("weights", weights, 4, checks.positive),
            rescale=flag("apply_scale", apply_scale),
        ),
        suppress=Suppress(labels=rois.view("nri") if indexed else None),
        value_checks=(image_sizes(im_info), *([_image_index_check(rois, entries)] if indexed else [])),
    )


def _decode(width: int, im_info: Operand, bounded: bool, low: int, high: int, clip_angle: float) -> Decode:
    decode = Decode(coding=Coding.DELTAS, image_info=im_info.view("ni"))
    bounds, bounded = (number("angle_bound_lo", low), number("angle_bound_hi", high)), flag("angle_bound_on", bounded)
    clip_angle = number("clip_angle_thresh", clip_angle)
    if width == 4:
        return decode
    if bounded and (bounds[1] <= bounds[0] or (bounds[1] - bounds[0]) % 180 != 0):
        raise BadValueError("angle_bound_hi", f"expected angle_bound_lo plus a multiple of 180, got {low} and {high}")
    return decode._replace(shape=Shape.ROTATED, angle_bounds=bounds if bounded else None, clip_angle=clip_angle)


def _image_index_check(rois: Operand, images: int) -> ValueCheck:
    def check(values: np.ndarray) -> None:
        index = values[:, 0]
        if not (
            ((index >= 0) & (index < images) & (index == np.floor(index))).all() and (index[1:] >= index[:-1]).all()
        ):
            raise BadValueError(
                "rois", f"expected ascending image indices from 0 to {images - 1} in column 0, got {index}"
            )

    return rois, check
