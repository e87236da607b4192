"""Paddle's generate_proposals."""

from collections.abc import Sequence

from boxsieve.core.engine import Array
from boxsieve.core.job import Clip, Coding, Decode, Job, Limit, Select, Suppress
from boxsieve.core.rules import IouTest, Rules, to_float32
from boxsieve.ops.checks import expect_shape, flag, image_sizes, number, numbers, positive, positive_or_none
from boxsieve.ops.feature_maps import head_level, per_anchor, with_anchors
from boxsieve.ops.operator import operator
from boxsieve.ops.results import padded_proposals, smaller, trimmed_proposals

RULES = Rules(iou_test=IouTest.NOT_AT_MOST, gaps_are_disjoint=True, zero_iou_disables=True)


@operator("scores", "bbox_deltas", "im_shape", "anchors", "variances")
def generate_proposals(
    scores: Array,
    bbox_deltas: Array,
    im_shape: Array,
    anchors: Array,
    variances: Array = None,
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 1000,
    nms_thresh: float = 0.5,
    min_size: float = 0.1,
    eta: float = 1.0,
    pixel_offset: bool = False,
    *,
    anchor_strides: Sequence[float] | None = None,
) -> Job:
    """Decode, clip and suppress the best anchors of each image, as Paddle does.

    `scores` is [N,A,H,W], `bbox_deltas` [N,4A,H,W] and `im_shape` [N,2] (height, width). `anchors` is
    [H,W,A,4], or one cell's [A,4] with `anchor_strides` (x, y). `variances` is like the former, or [4].
    A box survives at `IoU <= nms_thresh`. With `nms_thresh <= 0` neither NMS nor `post_nms_top_n` applies.

    Returns proposals by descending score. An image with none gets one all-zero row, as in Paddle;
    the padded form counts 0 for it. Only the padded form does not synchronise.
    """
    strides = None if anchor_strides is None else numbers("anchor_strides", anchor_strides, 2, positive)
    level = with_anchors(head_level(scores, bbox_deltas), scores, anchors, strides)
    if variances is not None:
        shared = variances.ndim == 1 and variances.shape[0] == 4
        view = variances.view("i") if shared else per_anchor(variances, scores, "variances")
        level = level._replace(variances=view)
    expect_shape(im_shape, "N,2", name="im_shape", N=scores.shape[0])
    top_k, limit = positive_or_none("pre_nms_top_n", pre_nms_top_n), positive_or_none("post_nms_top_n", post_nms_top_n)
    threshold = number("nms_thresh", nms_thresh)
    if to_float32(threshold) <= 0:
        limit = None
    candidates = smaller(level.rows * level.classes, top_k)
    return Job(
        scores.shape[0],
        (level,),
        RULES._replace(plus_one=flag("pixel_offset", pixel_offset)),
        trimmed_proposals(smaller(candidates, limit), placeholder=True),
        padded_proposals(limit or candidates),
        Select(top_k=top_k),
        Decode(
            coding=Coding.DELTAS,
            clip=Clip.EXACT,
            image_info=im_shape.view("ni"),
            min_size=max(number("min_size", min_size), 1.0),
        ),
        Suppress(iou_threshold=threshold, eta=number("eta", eta, 0)),
        Limit(limit),
        value_checks=(image_sizes(im_shape),),
    )
