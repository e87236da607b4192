"""The benchmark's workloads as calls: an operator's name, and its arguments."""

import functools

import numpy as np

from boxsieve.bench import inputs, workloads

_RPN = {"pre_nms_top_n": 6000, "post_nms_top_n": 1000, "nms_thresh": 0.7}
_ONNX = {"max_output_boxes_per_class": 100, "iou_threshold": 0.5, "score_threshold": 0.001}

WORKLOADS = {
    "rpn": ("generate_proposals", inputs.rpn, _RPN),
    "rpn adaptive": ("generate_proposals", inputs.rpn, {**_RPN, "eta": 0.999}),
    "fpn": ("generate_fpn_proposals", inputs.fpn, {}),
    "roi_head": ("box_with_nms_limit", inputs.roi_head, {"nms": 0.5}),
    "roi_head soft": ("box_with_nms_limit", inputs.roi_head, {"nms": 0.5, "soft_nms_enabled": True}),
    "dense": ("efficient_nms", inputs.dense, {"score_threshold": 0.001, "max_output_boxes": 300}),
    "dense agnostic": ("efficient_nms", inputs.dense, {"score_threshold": 0.001, "class_agnostic": True}),
    "dense top-k": ("efficient_nms", inputs.dense, {"score_threshold": 0.0, "pre_top_k": 5000}),
    "dense onnx": ("onnx_nms", inputs.dense_class_major, _ONNX),
    "dense onnx unlimited": ("onnx_nms", inputs.dense_class_major, {**_ONNX, "max_output_boxes_per_class": 8400}),
    "dense yolo": ("yolo_nms", inputs.dense_yolo, {}),
    "crowd": ("onnx_nms", inputs.crowd, {"max_output_boxes_per_class": 30_000, "iou_threshold": 0.5}),
}


@functools.cache
def workload(name, batch=1):
    operator, make_inputs, parameters = WORKLOADS[name]
    return operator, {**make_inputs(batch, 0), **parameters}


def crowd(count, seed=0):
    """Return boxes [R,4] and scores [R]."""
    made = workloads.crowd(1, seed, count)
    return made["boxes"][0], np.ascontiguousarray(made["scores"][0, :, 0])
