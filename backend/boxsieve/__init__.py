"""Exact, fast proposals and non-maximum suppression on CUDA and CPU."""

from collections.abc import Mapping as _Mapping

from boxsieve import ops as _ops
from boxsieve import padded
from boxsieve.ops.operator import Operator as _Operator
from boxsieve.ops.results import Detections, Proposals

__version__ = "0.1.0"


def _call_custom_op(name: str, padded: bool, result: object, arguments: _Mapping[str, object]) -> object:
    from boxsieve.torch.custom_ops import call_custom_op  # here, since it imports torch

    return call_custom_op(name, padded, result, arguments)


_Operator.call_custom_op = _call_custom_op

box_with_nms_limit = _ops.caffe2_nms.box_with_nms_limit.function(_ops.caffe2_nms.BoxesWithNmsLimit)
bbox_transform = _ops.caffe2_proposals.bbox_transform.function(_ops.caffe2_proposals.TransformedBoxes)
caffe2_generate_proposals = _ops.caffe2_proposals.caffe2_generate_proposals.function(
    _ops.caffe2_proposals.Caffe2Proposals
)
retinanet_nms = _ops.odtk.retinanet_nms.function(_ops.odtk.RetinaNetDetections)
onnx_nms = _ops.onnx.onnx_nms.function()
generate_proposals = _ops.paddle.generate_proposals.function(Proposals)
combined_nms = _ops.tensorflow.combined_nms.function(_ops.tensorflow.CombinedDetections)
efficient_nms = _ops.tensorrt.efficient_nms.function(Detections)
batched_nms = _ops.torchvision.batched_nms.function()
generate_fpn_proposals = _ops.torchvision.generate_fpn_proposals.function(Proposals)
nms = _ops.torchvision.nms.function()
nms_rotated = _ops.torchvision.nms_rotated.function()
get_valid_counts = _ops.tvm.get_valid_counts.function(_ops.tvm.ValidCounts)
tvm_all_class_nms = _ops.tvm.tvm_all_class_nms.function()
tvm_nms = _ops.tvm.tvm_nms.function()
yolo_nms = _ops.ultralytics.yolo_nms.function(_ops.ultralytics.YoloDetections)

__all__ = [
    "Detections",
    "Proposals",
    "batched_nms",
    "bbox_transform",
    "box_with_nms_limit",
    "caffe2_generate_proposals",
    "combined_nms",
    "efficient_nms",
    "generate_fpn_proposals",
    "generate_proposals",
    "get_valid_counts",
    "nms",
    "nms_rotated",
    "onnx_nms",
    "padded",
    "retinanet_nms",
    "tvm_all_class_nms",
    "tvm_nms",
    "yolo_nms",
]
