"""One question, put to each operator in its own terms: which of these boxes of one class survive at IoU 0.5?"""

import numpy as np

from boxsieve import padded


def _with_ids(boxes, scores):
    rows = np.c_[np.zeros_like(scores), scores, boxes]
    return rows[None], np.int32([len(rows)]), np.arange(len(rows), dtype=np.int32)[None]


def _as_yolo(boxes, scores):
    with np.errstate(invalid="ignore"):
        return np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], scores].T.copy()[None]


def _head(scores, cells):
    """Every box is an anchor with zero deltas: of a cell of its own, or all of one cell."""
    shape = (1, 1, 1, len(scores)) if cells else (1, len(scores), 1, 1)
    return scores.reshape(shape), np.zeros((1, 4 * shape[1], *shape[2:]), scores.dtype)


_IMAGE = np.float32([[1e4, 1e4]])

# From boxes, scores and a limit to positional and keyword arguments.
DETECTORS = {
    "nms": lambda b, s, limit: ((b, s, 0.5), {}),
    "batched_nms": lambda b, s, limit: ((b, s, np.zeros(len(s), np.int64), 0.5), {}),
    "box_with_nms_limit": lambda b, s, limit: (
        (np.c_[s, s], np.c_[b, b]),
        {"nms": 0.5, "detections_per_im": limit, "legacy_plus_one": False},
    ),
    "combined_nms": lambda b, s, limit: ((b[None, :, None], s[None, :, None], limit, limit), {}),
    "efficient_nms": lambda b, s, limit: ((b[None], s[None, :, None]), {"max_output_boxes": limit}),
    "onnx_nms": lambda b, s, limit: ((b[None], s[None, None], limit, 0.5), {}),
    "retinanet_nms": lambda b, s, limit: (
        (s[None], b.reshape(1, -1), np.zeros_like(s)[None]),
        {"nms_thresh": 0.5, "detections_per_im": limit},
    ),
    "tvm_all_class_nms": lambda b, s, limit: ((b[None], s[None, None], limit, 0.5), {}),
    "tvm_nms": lambda b, s, limit: ((*_with_ids(b, s), limit), {}),
    "yolo_nms": lambda b, s, limit: ((_as_yolo(b, s),), {"iou_thres": 0.5, "max_det": limit}),
}
PROPOSERS = {
    "generate_proposals": lambda b, s, limit: ((*_head(s, True), _IMAGE, b), {"post_nms_top_n": limit}),
    "generate_fpn_proposals": lambda b, s, limit: (
        (*([each] for each in _head(s, True)), _IMAGE, [b]),
        {"pre_nms_top_n": len(s), "post_nms_top_n": limit, "nms_thresh": 0.5},
    ),
    "caffe2_generate_proposals": lambda b, s, limit: (
        (*_head(s, False), np.float32([[1e4, 1e4, 1]]), b),
        {"post_nms_topN": limit, "nms_thresh": 0.5, "min_size": 0, "legacy_plus_one": False},
    ),
}


def survivors(device, name, boxes, scores=None, *, limit=10, dtype=np.float32):
    """Return the kept rows. Without `scores`, boxes are in descending score order."""
    boxes = np.array(boxes, dtype)
    scores = np.array(np.linspace(0.9, 0.5, len(boxes)) if scores is None else scores, dtype)
    args, kwargs = (DETECTORS | PROPOSERS)[name](boxes, scores, limit)
    found = device.run(getattr(padded, name), *args, **kwargs)
    if name in DETECTORS:
        return found.detection_indices[0, : found.num_detections[0, 0]].tolist()
    count = found.rpn_rois_num[0, 0]
    assert np.isfinite(found.rpn_roi_probs).all()
    rows = {tuple(box): row for row, box in enumerate(boxes.tolist())}  # of equal boxes, the last
    return [rows[tuple(box)] for box in found.rpn_rois[0, :count].tolist()]
