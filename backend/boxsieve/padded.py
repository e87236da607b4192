"""Each operator with outputs of a fixed, batch-first shape. These never wait for the device."""

from boxsieve import ops as _ops
from boxsieve.ops.results import Detections, Proposals

box_with_nms_limit = _ops.caffe2_nms.box_with_nms_limit.function(Detections, padded=True)
bbox_transform = _ops.caffe2_proposals.bbox_transform.function(_ops.caffe2_proposals.TransformedBoxes, padded=True)
caffe2_generate_proposals = _ops.caffe2_proposals.caffe2_generate_proposals.function(Proposals, padded=True)
retinanet_nms = _ops.odtk.retinanet_nms.function(Detections, padded=True)
onnx_nms = _ops.onnx.onnx_nms.function(Detections, padded=True)
generate_proposals = _ops.paddle.generate_proposals.function(Proposals, padded=True)
combined_nms = _ops.tensorflow.combined_nms.function(Detections, padded=True)
efficient_nms = _ops.tensorrt.efficient_nms.function(Detections, padded=True)
batched_nms = _ops.torchvision.batched_nms.function(Detections, padded=True)
generate_fpn_proposals = _ops.torchvision.generate_fpn_proposals.function(Proposals, padded=True)
nms = _ops.torchvision.nms.function(Detections, padded=True)
nms_rotated = _ops.torchvision.nms_rotated.function(Detections, padded=True)
get_valid_counts = _ops.tvm.get_valid_counts.function(_ops.tvm.ValidCounts, padded=True)
tvm_all_class_nms = _ops.tvm.tvm_all_class_nms.function(Detections, padded=True)
tvm_nms = _ops.tvm.tvm_nms.function(Detections, padded=True)
yolo_nms = _ops.ultralytics.yolo_nms.function(_ops.ultralytics.YoloDetections, padded=True)

__all__ = [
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
    "retinanet_nms",
    "tvm_all_class_nms",
    "tvm_nms",
    "yolo_nms",
]
