"""TensorRT's EfficientNMS_TRT node, as the keywords of `efficient_nms`."""

from typing import Any

import numpy as np
import onnx

from boxsieve.detectors.sources.image_input import INPUT_OPTIONS
from boxsieve.detectors.sources.onnx_file import OnnxFile

OP_TYPE = "EfficientNMS_TRT"
_ATTRIBUTES: dict[str, Any] = {
    "score_threshold": lambda value: float(str(np.float32(value))),  # 0.45 and not 0.44999998807907104
    "iou_threshold": lambda value: float(str(np.float32(value))),
    "max_output_boxes": int,
    "background_class": int,
    "box_coding": int,
    "score_activation": bool,
    "class_agnostic": bool,
}
_REQUIRED = {
    "score_threshold": "--score-threshold",
    "iou_threshold": "--iou-threshold",
    "max_output_boxes": "--max-detections",
}


def check(file: OnnxFile, node: onnx.NodeProto) -> None:
    file.options.allow_only([*INPUT_OPTIONS, "box_format", "box_units"], "a graph with an EfficientNMS_TRT node")
    if file.options.box_format == "cxcywh":
        raise file.error("--box-format: EfficientNMS_TRT returns corners, so expected xyxy or yxyx")
    if len([name for name in node.input if name]) not in (2, 3) or len(node.output) != 4:
        raise file.error("expected the EfficientNMS_TRT node to have 2 or 3 inputs and 4 outputs")


def keywords(file: OnnxFile, node: onnx.NodeProto) -> dict[str, Any]:
    parameters = {}
    for attribute in node.attribute:
        values = np.ravel(onnx.helper.get_attribute_value(attribute))  # YOLOv7 writes lists of one
        if attribute.name in _ATTRIBUTES and len(values) == 1 and values.dtype.kind in "if":
            parameters[attribute.name] = _ATTRIBUTES[attribute.name](values[0])
        elif attribute.name not in ("plugin_version", "plugin_namespace"):
            raise file.error(f"EfficientNMS_TRT's attribute {attribute.name!r} is unknown or not one number")
    parameters |= file.options.nms_parameters(*_REQUIRED)
    for name, flag in _REQUIRED.items():
        if name not in parameters:
            raise file.error(f"the EfficientNMS_TRT node has no {name}: give one with {flag}")
    if parameters["max_output_boxes"] < 1:
        raise file.error(f"max_output_boxes is {parameters['max_output_boxes']}: give a limit with --max-detections")
    return parameters
