"""The public operators, one file per original."""

from typing import Any

from boxsieve.ops import (
    caffe2_nms,
    caffe2_proposals,
    odtk,
    onnx,
    paddle,
    tensorflow,
    tensorrt,
    torchvision,
    tvm,
    ultralytics,
)
from boxsieve.ops.operator import Operator

_ALL: tuple[Operator[Any], ...] = (
    caffe2_nms.box_with_nms_limit,
    caffe2_proposals.bbox_transform,
    caffe2_proposals.caffe2_generate_proposals,
    odtk.retinanet_nms,
    onnx.onnx_nms,
    paddle.generate_proposals,
    tensorflow.combined_nms,
    tensorrt.efficient_nms,
    torchvision.batched_nms,
    torchvision.generate_fpn_proposals,
    torchvision.nms,
    torchvision.nms_rotated,
    tvm.get_valid_counts,
    tvm.tvm_all_class_nms,
    tvm.tvm_nms,
    ultralytics.yolo_nms,
)
OPERATORS = {each.name: each for each in _ALL}
