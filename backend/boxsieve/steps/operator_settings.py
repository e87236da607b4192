"""Config parameters that change what any served operator does, beside its own keywords, and their ranges."""

import functools
from collections.abc import Mapping
from typing import Any

from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.core.job import Job, Method
from boxsieve.ops.operator import Operator
from boxsieve.ops.request_parameters import read_number
from boxsieve.steps.model_config import ModelConfig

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


def configured(operator: Operator[Any], config: ModelConfig) -> Operator[Any]:
    suppress = config.parameter("suppress", bool, True)
    threshold = config.parameter("default_score_threshold", float | None, None)
    check_thresholds(operator, {"default_score_threshold": threshold})
    if suppress and threshold is None:
        return operator

    @functools.wraps(operator.describe)
    def describe(**arguments: Any) -> Job:
        job = operator.describe(**arguments)
        if threshold is not None:
            job = job._replace(select=job.select._replace(threshold=threshold))
        return job if suppress else job._replace(suppress=job.suppress._replace(method=Method.NONE))

    return Operator(describe, operator.tensors, operator.level_tensors)


def check_thresholds(operator: Operator[Any], parameters: Mapping[str, Any]) -> None:
    """Hold a config's thresholds to the ranges of the request parameters that replace them."""
    for key in parameters.keys() & _REQUEST_PARAMETERS.keys():
        given = parameters[key]
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and value != _NO_THRESHOLD.get((operator.name, key)):
                try:
                    read_number(_REQUEST_PARAMETERS[key], value)
                except RefusalError as refusal:
                    raise ConfigError(f"parameter '{key}': {refusal.reason}") from None
