"""Calls of every operator, in each mode that changes its outputs' shapes, at any sizes."""

from typing import NamedTuple

import torch
from torch.export import Dim


class Sizes(NamedTuple):
    """The letters of the shapes below. All differ, so that a tracer cannot take one for another."""

    N: int
    R: int
    C: int
    H: int
    W: int


SMALL, LARGE = Sizes(N=2, R=23, C=3, H=7, W=6), Sizes(N=5, R=131, C=9, H=4, W=17)


def boxes(shape):
    """Corners, or centre and size, with an angle if the last axis has five entries."""
    return (torch.rand(shape).reshape(-1, shape[-1]) * 20 + torch.tensor([0, 0, 20, 20, 0])[: shape[-1]]).reshape(shape)


def box_rows(shape):
    return boxes((*shape[:-1], shape[-1] // 4, 4)).reshape(shape)


def deltas(shape):
    return torch.randn(shape) / 4


def labels(shape):
    return torch.randint(3, shape)


def image_info(shape):
    return torch.tensor([90.0, 120.0, 1.0])[: shape[1]].repeat(shape[0], 1)


def counts(shape):
    return torch.full(shape, 20, dtype=torch.int32)


def tvm_rows(shape):
    return torch.cat([labels((*shape[:2], 1)), torch.rand(*shape[:2], 1), boxes((*shape[:2], 4))], dim=2)


class Case(NamedTuple):
    """Each tensor is a maker and a shape such as "N,4*R"; a list of them is an argument with one per level."""

    operator: str
    tensors: dict
    parameters: dict

    def inputs(self, sizes):
        torch.manual_seed(sizes.R)
        return self._map(lambda make, shape: make(eval(shape + ",", sizes._asdict())))

    def dynamic_shapes(self):
        """`Dim.DYNAMIC` makes `torch.export` fail if anything pins the size."""
        return self._map(lambda _, shape: [None if axis.isdigit() else Dim.DYNAMIC for axis in shape.split(",")])

    def _map(self, function):
        return {
            name: [function(*each) for each in tensor] if isinstance(tensor, list) else function(*tensor)
            for name, tensor in self.tensors.items()
        }


scores = torch.rand
_HEAD = {"scores": (scores, "N,3,H,W"), "bbox_deltas": (deltas, "N,12,H,W")}
_CLASS_MAJOR = {"boxes": (boxes, "N,R,4"), "scores": (scores, "N,C,R")}
_FLAT = {"boxes": (boxes, "R,4"), "scores": (scores, "R")}
_TVM = {"data": (tvm_rows, "N,R,6"), "valid_count": (counts, "N"), "indices": (labels, "N,R")}
_PADDLE = {**_HEAD, "im_shape": (image_info, "N,2")}

CASES = {
    "batched_nms": Case("batched_nms", {**_FLAT, "idxs": (labels, "R")}, {"iou_threshold": 0.5}),
    "bbox_transform": Case(
        "bbox_transform",
        {"rois": (boxes, "N,R,4"), "deltas": (deltas, "N,R,8"), "im_info": (image_info, "N,3")},
        {"weights": (10, 10, 5, 5)},
    ),
    "box_with_nms_limit": Case(
        "box_with_nms_limit",
        {"scores": (scores, "N,R,C"), "boxes": (box_rows, "N,R,4*C"), "num_rois": (counts, "N")},
        {"detections_per_im": 30},
    ),
    "box_with_nms_limit, soft and unlimited": Case(
        "box_with_nms_limit",
        {"scores": (scores, "R,3"), "boxes": (box_rows, "R,12")},
        {
            "score_thresh": [0, 0.2, 0.6],
            "detections_per_im": 0,
            "soft_nms_enabled": True,
            "soft_nms_method": "gaussian",
        },
    ),
    "caffe2_generate_proposals": Case(
        "caffe2_generate_proposals",
        {**_HEAD, "im_info": (image_info, "N,3"), "anchors": (boxes, "3,4")},
        {"min_size": 2},
    ),
    "combined_nms": Case(
        "combined_nms",
        {"boxes": (boxes, "N,R,C,4"), "scores": (scores, "N,R,C")},
        {"max_output_size_per_class": 4, "max_total_size": 20, "pad_per_class": True, "clip_boxes": False},
    ),
    "efficient_nms": Case(
        "efficient_nms",
        {"boxes": (deltas, "N,R,4"), "scores": (scores, "N,R,C"), "anchors": (boxes, "1,R,4")},
        {"box_coding": 1, "background_class": 0, "pre_top_k": 40},
    ),
    "generate_fpn_proposals": Case(
        "generate_fpn_proposals",
        {
            "scores": [(scores, "N,3,2*H,2*W"), _HEAD["scores"]],
            "bbox_deltas": [(deltas, "N,12,2*H,2*W"), _HEAD["bbox_deltas"]],
            "im_shape": (image_info, "N,2"),
            "anchors": [(boxes, "3,4")] * 2,
        },
        {"anchor_strides": [(4, 5), (8, 10)], "post_nms_top_n": 50},
    ),
    "generate_proposals": Case(
        "generate_proposals", {**_PADDLE, "anchors": (boxes, "H,W,3,4"), "variances": (scores, "H,W,3,4")}, {}
    ),
    "generate_proposals, sized by pre_nms_top_n": Case(
        "generate_proposals",
        {**_PADDLE, "anchors": (boxes, "3,4")},
        {"anchor_strides": (8, 8), "pre_nms_top_n": 150, "post_nms_top_n": 0},
    ),
    "get_valid_counts": Case("get_valid_counts", {"data": _TVM["data"]}, {"score_threshold": 0.5}),
    "nms": Case("nms", _FLAT, {"iou_threshold": 0.5}),
    "nms, ios": Case("nms", _FLAT, {"iou_threshold": 0.8, "metric": "ios"}),
    "nms_rotated": Case(
        "nms_rotated", {**_FLAT, "boxes": (boxes, "R,5")}, {"iou_threshold": 0.3, "unit": "radians", "clockwise": True}
    ),
    "onnx_nms": Case("onnx_nms", _CLASS_MAJOR, {"max_output_boxes_per_class": 30, "iou_threshold": 0.5}),
    "retinanet_nms": Case(
        "retinanet_nms",
        {"scores": (scores, "N,R"), "boxes": (box_rows, "N,4*R"), "classes": (labels, "N,R")},
        {"nms_thresh": 0.5, "detections_per_im": 10},
    ),
    "tvm_all_class_nms": Case("tvm_all_class_nms", _CLASS_MAJOR, {"iou_threshold": 0.5}),
    "tvm_all_class_nms, tensorflow": Case(
        "tvm_all_class_nms", _CLASS_MAJOR, {"max_output_boxes_per_class": 30, "output_format": "tensorflow"}
    ),
    "tvm_nms": Case("tvm_nms", _TVM, {"top_k": 30}),
    "tvm_nms, rows": Case("tvm_nms", _TVM, {"return_indices": False}),
    "yolo_nms": Case("yolo_nms", {"prediction": (scores, "N,4+C,R")}, {}),
    "yolo_nms, rotated": Case("yolo_nms", {"prediction": (scores, "N,5+C,R")}, {"rotated": True}),
    "yolo_nms, extras": Case("yolo_nms", {"prediction": (scores, "N,9,R")}, {"nc": 3, "classes": [0, 2]}),
}
