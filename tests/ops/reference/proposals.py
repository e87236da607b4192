"""The operators that decode R-CNN deltas."""

import numpy as np

from tests.ops.reference.geometry import (
    above_float64,
    best_first,
    f32,
    finite,
    greedy,
    not_at_most,
    polygons,
    upright_iou,
)
from tests.ops.reference.outputs import Expected, counts, pad


def _grown(sizes, deltas):
    return sizes * np.exp(np.minimum(deltas, f32(np.log(1000 / 16))).astype(float)).astype(f32)


def _decode(anchors, deltas, pixel):
    sizes = anchors[:, 2:] - anchors[:, :2] + f32(pixel)
    centres, sizes = anchors[:, :2] + sizes / 2 + deltas[:, :2] * sizes, _grown(sizes, deltas[:, 2:])
    return np.concatenate([centres - sizes / 2, centres + sizes / 2 - f32(pixel)], 1)


def _clip(boxes, height, width, pixel):
    return np.maximum(np.minimum(boxes, f32([width, height] * 2) - f32(pixel)), 0)


def _caffe2_boxes(
    anchors,
    deltas,
    height,
    width,
    pixel,
    angle_bound_on=True,
    angle_bound_lo=-90,
    angle_bound_hi=90,
    clip_angle_thresh=1.0,
):
    """Return the clipped boxes, and which were finite before."""
    if anchors.shape[1] == 4:
        boxes = _decode(anchors, deltas, pixel)
        return _clip(boxes, height, width, pixel), finite(boxes)
    centres, sizes = anchors[:, :2] + deltas[:, :2] * anchors[:, 2:4], _grown(anchors[:, 2:4], deltas[:, 2:4])
    angle, span = anchors[:, 4] + deltas[:, 4] * f32(180 / np.pi), angle_bound_hi - angle_bound_lo
    if angle_bound_on:
        angle = np.where(angle < angle_bound_lo, angle + span, np.where(angle > angle_bound_hi, angle - span, angle))
    boxes, reach = np.c_[centres, sizes, angle], (sizes - pixel) / 2
    low, high = np.split(_clip(np.c_[centres - reach, centres + reach], height, width, pixel), 2, 1)
    clipped = np.c_[(low + high) / 2, high - low + pixel, angle]
    return np.where(abs(angle[:, None]) <= f32(clip_angle_thresh), clipped, boxes), finite(boxes)


def _flat_head(scores, deltas, width=4):
    """One image's maps in (H,W,A) order."""
    return scores.transpose(1, 2, 0).ravel(), deltas.transpose(1, 2, 0).reshape(-1, width)


def _flat_anchors(anchors, strides, grid):
    if strides is None:
        return anchors.reshape(-1, 4)
    y, x = np.indices(grid, f32).reshape(2, -1, 1)
    shifts = np.zeros((x.size, 1, anchors.shape[1]), f32)
    shifts[..., 0], shifts[..., 1] = x * f32(strides[0]), y * f32(strides[1])
    if anchors.shape[1] == 4:
        shifts[..., 2:] = shifts[..., :2]
    return (anchors + shifts).reshape(-1, anchors.shape[1])


def _limit(value):
    return value if value > 0 else None


def _padded(boxes, scores, capacity):
    return pad(boxes, capacity, dtype=float), pad(scores, capacity)[..., None], counts(scores)[:, None]


def _end_to_end(boxes, scores):
    return np.concatenate(boxes, dtype=float), np.concatenate(scores)[:, None], counts(scores)


def _adaptive_nms(boxes, order, threshold, eta, pixel, limit):
    kept, highest, boxes = [], np.zeros(len(order), f32), boxes[order]
    for place, box in enumerate(boxes):
        if highest[place] <= threshold and len(kept) != limit:
            kept.append(order[place])
            apart = ((boxes[:, :2] > box[2:]) | (boxes[:, 2:] < box[:2])).any(1)
            highest = np.maximum(highest, np.where(apart, 0, upright_iou(box, boxes, pixel)))
            if eta < 1 and threshold > 0.5:
                threshold *= eta
    return np.array(kept, int)


def generate_proposals(
    scores,
    bbox_deltas,
    im_shape,
    anchors,
    variances=None,
    pre_nms_top_n=6000,
    post_nms_top_n=1000,
    nms_thresh=0.5,
    min_size=0.1,
    eta=1.0,
    pixel_offset=False,
    anchor_strides=None,
):
    anchors, pixel = _flat_anchors(anchors, anchor_strides, scores.shape[2:]), int(pixel_offset)
    limit, rois, probs = _limit(post_nms_top_n) if nms_thresh > 0 else None, [], []
    for head_scores, head_deltas, (height, width) in zip(scores, bbox_deltas, im_shape, strict=True):
        flat, deltas = _flat_head(head_scores, head_deltas)
        decoded = _decode(anchors, deltas if variances is None else deltas * variances.reshape(-1, 4), pixel)
        boxes, order = _clip(decoded, height, width, pixel), best_first(flat, top=_limit(pre_nms_top_n))
        large = (boxes[:, 2:] - boxes[:, :2] + pixel >= f32(max(min_size, 1))).all(1)
        order = order[(finite(decoded) & large)[order]]
        if nms_thresh > 0:
            order = _adaptive_nms(boxes, order, f32(nms_thresh), f32(eta), pixel, limit)
        rois.append(boxes[order])
        probs.append(flat[order])
    exact = _end_to_end(*([each if len(each) else pad([each], 1)[0] for each in column] for column in (rois, probs)))
    return Expected(exact, _padded(rois, probs, limit or len(anchors[: _limit(pre_nms_top_n)])))


def generate_fpn_proposals(
    scores,
    bbox_deltas,
    im_shape,
    anchors,
    pre_nms_top_n=1000,
    post_nms_top_n=1000,
    nms_thresh=0.7,
    min_size=1e-3,
    score_thresh=0.0,
    anchor_strides=None,
):
    rois, probs = [], []
    for image, (height, width) in enumerate(im_shape):
        survivors = []
        for level, strides in enumerate(anchor_strides or [None] * len(scores)):
            logits, deltas = _flat_head(scores[level][image], bbox_deltas[level][image])
            decoded = _decode(_flat_anchors(anchors[level], strides, scores[level].shape[2:]), deltas, 0)
            boxes, order = _clip(decoded, height, width, 0), best_first(logits, top=pre_nms_top_n)
            sigmoid = 1 / (1 + np.exp(-logits.astype(float)))
            large = (boxes[:, 2:] - boxes[:, :2] >= f32(min_size)).all(1)
            order = order[(finite(decoded) & large & (sigmoid.astype(f32) >= f32(score_thresh)))[order]]
            kept = greedy(boxes, order, above_float64(nms_thresh), limit=post_nms_top_n)
            survivors.append(np.c_[boxes, sigmoid, logits][kept])
        merged = np.concatenate(survivors)
        merged = merged[best_first(merged[:, 5], top=post_nms_top_n)]
        rois.append(merged[:, :4])
        probs.append(merged[:, 4])
    return Expected(_end_to_end(rois, probs), _padded(rois, probs, post_nms_top_n))


def caffe2_generate_proposals(
    scores,
    bbox_deltas,
    im_info,
    anchors,
    spatial_scale=1 / 16,
    pre_nms_topN=6000,
    post_nms_topN=300,
    nms_thresh=0.7,
    min_size=16,
    legacy_plus_one=True,
    **angles,
):
    anchors, pixel = _flat_anchors(anchors, [1 / f32(spatial_scale)] * 2, scores.shape[2:]), int(legacy_plus_one)
    rotated, rois, probs = anchors.shape[1] == 5, [], []
    for head_scores, head_deltas, (height, width, scale) in zip(scores, bbox_deltas, im_info, strict=True):
        flat, deltas = _flat_head(head_scores, head_deltas, anchors.shape[1])
        boxes, valid = _caffe2_boxes(anchors, deltas, int(height), int(width), pixel, **angles)
        sizes = boxes[:, 2:4] if rotated else boxes[:, 2:] - boxes[:, :2] + pixel
        centres = boxes[:, :2] if rotated else boxes[:, :2] + sizes / 2
        valid &= ((sizes >= f32(min_size) * scale) & (centres < f32([width, height]))).all(1)
        order, shapes = best_first(flat, top=_limit(pre_nms_topN)), polygons(boxes) if rotated else boxes
        kept = greedy(shapes, order[valid[order]], not_at_most(nms_thresh), pixel=pixel, limit=_limit(post_nms_topN))
        rois.append(boxes[kept])
        probs.append(flat[kept])
    indexed = [np.c_[np.full(len(boxes), float(image)), boxes] for image, boxes in enumerate(rois)]
    capacity = _limit(post_nms_topN) or len(anchors[: _limit(pre_nms_topN)])
    return Expected((np.concatenate(indexed), np.concatenate(probs)), _padded(rois, probs, capacity))


def bbox_transform(
    rois, deltas, im_info, weights=(1, 1, 1, 1), apply_scale=True, rotated=False, legacy_plus_one=True, **angles
):
    size = 5 if rotated else 4
    if rois.ndim == 3:
        images = np.indices(rois.shape[:2])[0]
    else:
        images = rois[:, 0].astype(int) if rois.shape[1] > size else np.zeros(len(rois), int)
    result, classes = np.zeros(deltas.shape), deltas.shape[-1] // size
    for image, (height, width, scale) in enumerate(im_info):
        mine, scales = images == image, f32([scale] * 4 + [1])[:size]
        anchors = (rois[mine][:, -size:] / scales).repeat(classes, 0)
        steps = deltas[mine].reshape(-1, size) / f32([*weights, 1])[:size]
        bounds = int(height / scale + 0.5), int(width / scale + 0.5)
        boxes, _ = _caffe2_boxes(anchors, steps, *bounds, int(legacy_plus_one), **angles)
        result[mine] = (boxes * scales if apply_scale else boxes).reshape(-1, classes * size)
    outputs = result, np.bincount(images.ravel(), minlength=len(im_info)).astype(f32)
    return Expected(outputs, outputs)
