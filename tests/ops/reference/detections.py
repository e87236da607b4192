"""The operators that suppress a detector's final boxes."""

import numpy as np

from tests.ops.reference.geometry import (
    above,
    above_float64,
    at_least,
    best_first,
    corners,
    f32,
    fast,
    finite,
    greedy,
    ios,
    iou,
    not_at_most,
    ordered,
    polygons,
    turned,
)
from tests.ops.reference.outputs import Expected, Found, as_detections, counts, pad


def _kept_indices(boxes, shapes, scores, idxs, threshold, metric="iou"):
    measure = {"iou": iou, "ios": ios}[metric]
    kept = greedy(shapes, best_first(scores), above_float64(threshold), groups=idxs, measure=measure)
    classes = np.zeros(len(scores)) if idxs is None else idxs
    found = Found(boxes, scores, classes, np.arange(len(scores))).take(kept)
    return Expected((kept.astype(np.int64),), as_detections([found], len(scores)))


def nms(boxes, scores, iou_threshold, metric="iou"):
    return _kept_indices(boxes, boxes, scores, None, iou_threshold, metric)


def batched_nms(boxes, scores, idxs, iou_threshold, metric="iou"):
    return _kept_indices(boxes, boxes, scores, idxs, iou_threshold, metric)


def nms_rotated(boxes, scores, iou_threshold, idxs=None, *, unit, clockwise):
    to_radians = (np.pi / 180 if unit == "degrees" else 1) * (-1 if clockwise else 1)
    return _kept_indices(boxes, polygons(boxes, to_radians), scores, idxs, iou_threshold)


def _pairs(boxes, scores):
    """Every (row, class) pair of one image, in that order. `boxes` is [R,1 or C,D]."""
    rows, classes = np.indices(scores.shape).reshape(2, -1)
    return Found(boxes[rows, classes % boxes.shape[1]], scores.ravel(), classes, rows)


def _within_class_limit(kept, classes, limit):
    if limit is None:
        return kept
    ranks = np.zeros(len(kept), int)
    for class_ in np.unique(classes[kept]):
        mine = classes[kept] == class_
        ranks[mine] = np.arange(mine.sum())
    return kept[ranks < limit]


def _per_class_nms(boxes, scores, threshold, suppresses, limit, reorder=True):
    """One image's survivors by descending score. `boxes` is [R,1 or C,4] and `scores` [R,C]."""
    pairs = _pairs(boxes, scores)
    order = best_first(pairs.scores, True if threshold is None else pairs.scores > f32(threshold))
    shapes = ordered(pairs.boxes) if reorder else pairs.boxes
    kept = [greedy(shapes, order[pairs.classes[order] == c], suppresses, limit=limit) for c in range(scores.shape[1])]
    return pairs.take(np.sort(np.concatenate(kept))).by_score()


def _by_class(found):
    return found.take(np.argsort(found.classes, kind="stable"))


def _index_triples(images):
    rows = [np.c_[np.full(len(each.rows), n), each.classes, each.rows] for n, each in enumerate(map(_by_class, images))]
    return np.concatenate(rows).astype(np.int64)


def onnx_nms(boxes, scores, max_output_boxes_per_class=0, iou_threshold=0.0, score_threshold=None, center_point_box=0):
    limit, boxes = max(max_output_boxes_per_class, 0), corners(boxes) if center_point_box else boxes
    images = [
        _per_class_nms(boxes[n, :, None], each.T, score_threshold, above(iou_threshold), limit, not center_point_box)
        for n, each in enumerate(scores)
    ]
    return Expected((_index_triples(images),), as_detections(images, scores.shape[1] * min(limit, scores.shape[2])))


def _tvm_rule(threshold):
    return at_least(threshold if threshold > 0 else np.nan)


def tvm_all_class_nms(
    boxes, scores, max_output_boxes_per_class=-1, iou_threshold=-1.0, score_threshold=-1.0, output_format="onnx"
):
    _, classes, rows = scores.shape
    limit = min(max_output_boxes_per_class, rows) if max_output_boxes_per_class > 0 else rows
    images = [
        _per_class_nms(boxes[n, :, None], each.T, score_threshold, _tvm_rule(iou_threshold), limit)
        for n, each in enumerate(scores)
    ]
    if output_format == "onnx":
        triples = _index_triples(images)
        exact = pad([triples], scores.size)[0], counts([triples], np.int64)
    else:
        grouped = [_by_class(each) for each in images]
        indices, kept_scores = [np.c_[each.classes, each.rows] for each in grouped], [each.scores for each in grouped]
        exact = pad(indices, classes * rows), pad(kept_scores, classes * rows), counts(indices, np.int64)
    return Expected(exact, as_detections(images, classes * limit))


def combined_nms(
    boxes,
    scores,
    max_output_size_per_class,
    max_total_size,
    iou_threshold=0.5,
    score_threshold=-np.inf,
    pad_per_class=False,
    clip_boxes=True,
):
    total = min(max_total_size, max_output_size_per_class * scores.shape[2]) if pad_per_class else max_total_size
    images = [
        _per_class_nms(*image, score_threshold, above(iou_threshold), max_output_size_per_class).take(slice(total))
        for image in zip(boxes, scores, strict=True)
    ]
    if clip_boxes:
        images = [each._replace(boxes=each.boxes.clip(0, 1)) for each in images]
    padded = count, kept_boxes, kept_scores, classes, _ = as_detections(images, total)
    return Expected((kept_boxes, kept_scores, classes.astype(f32), count[:, 0]), padded)


def _efficient_boxes(boxes, anchors, coding):
    if anchors is None:
        return corners(boxes) if coding else boxes
    if coding == 0:
        return ordered(boxes) + ordered(anchors)
    centres = boxes[..., :2] * anchors[..., 2:] + anchors[..., :2]
    return corners(np.concatenate([centres, anchors[..., 2:] * np.exp(boxes[..., 2:].astype(float)).astype(f32)], -1))


def efficient_nms(
    boxes,
    scores,
    anchors=None,
    score_threshold=0.05,
    iou_threshold=0.5,
    max_output_boxes=100,
    background_class=-1,
    score_activation=False,
    box_coding=0,
    class_agnostic=False,
    max_output_boxes_per_class=None,
    pre_top_k=None,
):
    boxes = boxes[:, :, None] if boxes.ndim == 3 else boxes
    boxes = _efficient_boxes(boxes, None if anchors is None else anchors[..., None, :], box_coding)
    floors, images = np.broadcast_to(f32(score_threshold), scores.shape[2]).astype(float), []
    if score_activation:
        floors = np.where(floors <= 0, -32768, np.log(floors / (1 - floors)))
    for image in zip(boxes, scores, strict=True):
        pairs = _pairs(*image)
        passing = (pairs.scores >= f32(floors)[pairs.classes]) & (pairs.classes != background_class)
        kept = greedy(
            ordered(pairs.boxes),
            best_first(pairs.scores, passing, pre_top_k),
            at_least(iou_threshold),
            groups=None if class_agnostic else pairs.classes,
            limit=max_output_boxes if max_output_boxes_per_class is None else None,
        )
        found = pairs.take(_within_class_limit(kept, pairs.classes, max_output_boxes_per_class)[:max_output_boxes])
        if score_activation:
            found = found._replace(scores=1 / (1 + np.exp(-found.scores.astype(float))))
        if anchors is not None and box_coding:
            found = found._replace(boxes=found.boxes.astype(float))
        images.append(found)
    outputs = as_detections(images, max_output_boxes)
    return Expected(outputs, outputs)


def yolo_nms(
    prediction,
    conf_thres=0.25,
    iou_thres=0.45,
    classes=None,
    agnostic=False,
    multi_label=False,
    max_det=300,
    nc=None,
    objectness=False,
    rotated=False,
):
    images, extras = [], []
    for rows in prediction if objectness else prediction.transpose(0, 2, 1):
        channels = rows[:, 5 if objectness else 4 : -1 if rotated else None]
        scores, rest = np.split(channels, [nc or channels.shape[1]], 1)
        scores = scores * rows[:, 4:5] if objectness else scores
        pairs = _pairs(rows[:, None, [0, 1, 2, 3, -1]] if rotated else corners(rows[:, None, :4]), scores)
        passing = pairs.scores > np.broadcast_to(f32(conf_thres), scores.shape[1])[pairs.classes]
        if not multi_label:
            passing &= pairs.classes == np.where(np.isnan(scores), -np.inf, scores).argmax(1)[pairs.rows]
        if classes is not None:
            passing &= np.isin(pairs.classes, classes)
        order, groups = best_first(pairs.scores, passing), None if agnostic else pairs.classes
        if rotated:
            kept = fast(pairs.boxes, order, iou_thres, groups=groups, limit=max_det)
        else:
            kept = greedy(pairs.boxes, order, above_float64(iou_thres), groups=groups, limit=max_det)
        images.append(pairs.take(kept))
        extras.append(rest[images[-1].rows])
    outputs = *as_detections(images, max_det), pad(extras, max_det)
    return Expected(outputs, outputs)


def retinanet_nms(scores, boxes, classes, nms_thresh, detections_per_im, rotated=False):
    images, given = [], []
    for image, rows in enumerate(boxes.reshape(*scores.shape, 6 if rotated else 4)):
        shapes = shown = rows
        if rotated:
            x1, y1, x2, y2, sin, cos = rows.astype(float).T
            centres, sizes = np.c_[x1 + x2, y1 + y2] / 2, np.c_[x2 - x1, y2 - y1]
            shapes = turned(centres, sizes, sin, cos)
            shown = np.c_[centres, sizes * np.hypot(sin, cos)[:, None], -np.degrees(np.arctan2(sin, cos))]
        order, groups = best_first(scores[image], scores[image] > 0), np.trunc(classes[image])
        kept = greedy(shapes, order, above(nms_thresh), groups=groups, pixel=1, limit=detections_per_im)
        images.append(Found(shown, scores[image], classes[image], np.arange(len(rows))).take(kept))
        given.append(rows[kept].ravel())
    exact = (
        pad([each.scores for each in images], detections_per_im),
        pad(given, detections_per_im * (6 if rotated else 4)),
        pad([each.classes for each in images], detections_per_im),
    )
    return Expected(exact, as_detections(images, detections_per_im))


def get_valid_counts(data, score_threshold=0.0, id_index=0, score_index=1):
    valid = data[..., score_index] > f32(score_threshold)
    if id_index >= 0:
        valid &= data[..., id_index] >= 0
    indices, rows = [np.flatnonzero(each) for each in valid], data.shape[1]
    moved = [image[each] for image, each in zip(data, indices, strict=True)]
    outputs = counts(indices), pad(moved, rows, -1), pad(indices, rows, -1, np.int32)
    return Expected(outputs, outputs)


def tvm_nms(
    data,
    valid_count,
    indices,
    max_output_size=-1,
    iou_threshold=0.5,
    force_suppress=False,
    top_k=-1,
    coord_start=2,
    score_index=1,
    id_index=0,
    return_indices=True,
    invalid_to_bottom=False,
):
    images, out, size = [], np.full_like(data, -1), data.shape[1]
    limit, top = max_output_size if max_output_size >= 0 else None, min(top_k, size) if top_k > 0 else size
    for image, rows in enumerate(data):
        boxes, scores = rows[:, coord_start : coord_start + 4], rows[:, score_index]
        ids = rows[:, id_index] if id_index >= 0 else np.zeros(size)
        order, groups = best_first(scores[: valid_count[image]], top=top), None if force_suppress else ids
        kept = greedy(ordered(boxes), order, _tvm_rule(iou_threshold), groups=groups, limit=limit)
        out[image, np.arange(len(kept)) if invalid_to_bottom else np.flatnonzero(np.isin(order, kept))] = rows[kept]
        images.append(Found(boxes, scores, ids, indices[image]).take(kept))
    sources = [each.rows for each in images]
    exact = (pad(sources, size, -1, np.int32), counts(sources)[:, None]) if return_indices else (out,)
    return Expected(exact, as_detections(images, top if limit is None else limit))


def _soft_nms(shapes, scores, rows, pixel, weigh, least):
    picks, scores = [], scores.copy()
    while len(rows):
        best = scores[rows].argmax()
        rows[[0, best]] = rows[[best, 0]]
        pick, rows = rows[0], rows[1:]
        picks.append(pick)
        scores[rows] *= weigh(iou(shapes[pick], shapes[rows], pixel))
        rows = rows[scores[rows] >= f32(least)]
    return np.array(picks, int), scores


def box_with_nms_limit(
    scores,
    boxes,
    batch_splits=None,
    score_thresh=0.05,
    nms=0.3,
    detections_per_im=100,
    soft_nms_enabled=False,
    soft_nms_method="linear",
    soft_nms_sigma=0.5,
    soft_nms_min_score_thres=0.001,
    rotated=False,
    cls_agnostic_bbox_reg=False,
    input_boxes_include_bg_cls=True,
    output_classes_include_bg_cls=True,
    legacy_plus_one=True,
    num_rois=None,
):
    def weigh(overlap):
        if soft_nms_method == "linear":
            return np.where(overlap > f32(nms), 1 - overlap, 1)
        return np.exp((-overlap * overlap / f32(soft_nms_sigma)).astype(float)).astype(f32)

    def one_class(image_scores, image_boxes, j):
        column, width = j if input_boxes_include_bg_cls else j - 1, 5 if rotated else 4
        own = image_boxes[:, (0 if cls_agnostic_bbox_reg else column) * width :][:, :width]
        shapes, values, pixel = polygons(own) if rotated else own, image_scores[:, column], int(legacy_plus_one)
        passing = (values > np.broadcast_to(f32(score_thresh), classes)[column]) & finite(own)
        if soft_nms_enabled:
            kept, values = _soft_nms(shapes, values, np.flatnonzero(passing), pixel, weigh, soft_nms_min_score_thres)
            values = values.astype(float) if rotated or soft_nms_method == "gaussian" else values
        else:
            kept = greedy(shapes, best_first(values, passing), not_at_most(nms), pixel=pixel, limit=limit)
        return Found(own[kept], values[kept], np.full(len(kept), j), kept)

    rows, classes = scores.shape[-2:]
    limit, images, sizes = detections_per_im if detections_per_im > 0 else None, [], []
    if scores.ndim == 3:
        parts = [(n, slice(None if num_rois is None else num_rois[n])) for n in range(len(scores))]
    else:
        edges = np.cumsum([0, *([rows] if batch_splits is None else batch_splits)]).astype(int)
        parts = map(slice, edges[:-1], edges[1:])
    for part in parts:
        per_class = [one_class(scores[part], boxes[part], j) for j in range(1, classes)]
        found = Found(*map(np.concatenate, zip(*per_class, strict=True)))
        found = found.take(np.sort(best_first(found.scores, top=limit)))
        sizes.append(np.bincount(found.classes, minlength=classes))
        images.append(found._replace(classes=found.classes - (not output_classes_include_bg_cls)))
    joined = Found(*map(np.concatenate, zip(*images, strict=True)))
    splits = counts([each.rows for each in images], f32)
    exact = joined.scores, joined.boxes, joined.classes.astype(f32), splits, np.int32(joined.rows), np.int32(sizes)
    return Expected(exact, as_detections([each.by_score() for each in images], limit or rows * (classes - 1)))
