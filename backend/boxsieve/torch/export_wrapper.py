"""A drop-in for MMYOLO's `efficient_nms`: real detections when run, TensorRT's node when exported to ONNX."""

import warnings
from typing import Any

import torch

from boxsieve.torch.custom_ops import CUSTOM_OPS

NODE = "TRT::EfficientNMS_TRT"
_OP = CUSTOM_OPS["efficient_nms", True]
_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s"}


def efficient_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    max_output_boxes_per_class: int = 1000,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.05,
    pre_top_k: int = -1,
    keep_top_k: int = 100,
    box_coding: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `dets` [N,keep_top_k,5] (corners, then score) and int32 `labels` [N,keep_top_k], padded with 0.

    `boxes` is [N,R,4] or [N,R,C,4]: corners, or with `box_coding=1` centre and size. `scores` is [N,R,C].
    The node cannot express `max_output_boxes_per_class` or `pre_top_k`, so they apply neither to it nor
    here, and a value that could matter gives a warning. `boxsieve.efficient_nms` applies both.
    """
    if not torch.compiler.is_dynamo_compiling():  # a warning would break the graph
        _warn_if_ignored(max_output_boxes_per_class, pre_top_k, keep_top_k)
    parameters = {
        "background_class": -1,
        "box_coding": int(box_coding),
        "iou_threshold": float(iou_threshold),
        "max_output_boxes": int(keep_top_k),
        "score_activation": 0,
        "score_threshold": float(score_threshold),
    }
    if not torch.onnx.is_in_onnx_export():
        outputs = _detect(boxes, scores, parameters)
    elif torch.jit.is_tracing():
        outputs = _TorchScriptNode.apply(boxes, scores, parameters)
    else:
        outputs = _symbolic_node(boxes, scores, parameters)
    _, kept_boxes, kept_scores, labels = outputs
    return torch.cat([kept_boxes, kept_scores.unsqueeze(2)], dim=2), labels


def _warn_if_ignored(per_class: int, pre_top_k: int, keep_top_k: int) -> None:
    for name, value, matters in (
        ("max_output_boxes_per_class", per_class, 0 <= per_class < keep_top_k),
        ("pre_top_k", pre_top_k, pre_top_k > 0),
    ):
        if matters:
            warnings.warn(f"{name}={value} has no effect: {NODE} has no such attribute", stacklevel=3)


def _detect(boxes: torch.Tensor, scores: torch.Tensor, parameters: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Return the node's four outputs, which have the inputs' float type."""
    count, kept_boxes, kept_scores, labels, _ = _OP({"boxes": boxes, "scores": scores, **parameters})
    return count, kept_boxes.to(boxes.dtype), kept_scores.to(boxes.dtype), labels


def _attributes(parameters: dict[str, Any]) -> dict[str, Any]:
    return {**parameters, "plugin_version": "1"}


def _symbolic_node(boxes: torch.Tensor, scores: torch.Tensor, parameters: dict[str, Any]) -> Any:
    """For the exporter built on `torch.export`."""
    outputs = _OP.empty_outputs(*_OP.encode({"boxes": boxes, "scores": scores, **parameters}))[:4]
    dtypes, shapes = [torch.int32, boxes.dtype, boxes.dtype, torch.int32], [each.shape for each in outputs]
    return torch.onnx.ops.symbolic_multi_out(
        NODE, (boxes, scores), _attributes(parameters), dtypes=dtypes, shapes=shapes, version=1
    )


class _TorchScriptNode(torch.autograd.Function):
    """For the exporter built on TorchScript, `dynamo=False`."""

    @staticmethod
    def forward(_: Any, boxes: torch.Tensor, scores: torch.Tensor, parameters: dict[str, Any]) -> Any:
        return _detect(boxes, scores, parameters)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, parameters: dict[str, Any]) -> Any:
        attributes = {
            f"{name}_{_ATTRIBUTE_SUFFIXES[type(value)]}": value for name, value in _attributes(parameters).items()
        }
        outputs = graph.op(NODE, boxes, scores, outputs=4, **attributes)
        # ONNX cannot infer the shapes of a node that it does not know.
        floats, rows = boxes.type(), parameters["max_output_boxes"]
        integers, images = floats.with_dtype(torch.int32), (floats.varyingSizes() or [None])[0]
        tails = ((integers, [1]), (floats, [rows, 4]), (floats, [rows]), (integers, [rows]))
        for output, (kind, tail) in zip(outputs, tails, strict=True):
            output.setType(kind.with_sizes([images, *tail]))
        return outputs
