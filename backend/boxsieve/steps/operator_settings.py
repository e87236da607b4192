"""Config parameters that change what any served operator does, beside its own keywords."""

import functools
from typing import Any

from boxsieve.core.job import Job, Method
from boxsieve.ops.operator import Operator
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.operator_thresholds import check_thresholds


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
