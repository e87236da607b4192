"""A config's thresholds, held to the ranges of the request parameters that replace them."""

from collections.abc import Mapping
from typing import Any

from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.ops.operator import Operator
from boxsieve.ops.request_parameters import read_overrides

# By the originals' names. In Python the operators take what their originals take, such as an IoU threshold of 50.
_REQUEST_PARAMETERS = {
    **dict.fromkeys(["score_threshold", "score_thresh", "conf_thres", "default_score_threshold"], "score_threshold"),
    **dict.fromkeys(["iou_threshold", "iou_thres", "nms_thresh", "nms"], "iou_threshold"),
}
# How two originals write "no threshold". These are their own defaults, or stand in their manuals.
_NO_THRESHOLD = {
    ("combined_nms", "score_threshold"): float("-inf"),
    ("tvm_nms", "iou_threshold"): -1,
    ("tvm_all_class_nms", "iou_threshold"): -1,
}


def check_thresholds(operator: Operator[Any], parameters: Mapping[str, Any]) -> None:
    for key in parameters.keys() & _REQUEST_PARAMETERS.keys():
        given = parameters[key]
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and value != _NO_THRESHOLD.get((operator.name, key)):
                try:
                    read_overrides({_REQUEST_PARAMETERS[key]: value})
                except RefusalError as refusal:
                    raise ConfigError(f"parameter '{key}': {refusal.reason}") from None
