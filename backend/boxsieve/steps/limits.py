"""How large a request may be. Each limit is a config parameter: `boxes` is `limit_boxes`."""

import math
from typing import NamedTuple, TypeVar

from boxsieve.core.errors import ConfigError, check_limit
from boxsieve.core.job import Grouping, Job, Layout, Method, Placement, output_shapes
from boxsieve.core.metric import Metric
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.model_config import ModelConfig

# Work is counted in comparisons of two upright boxes. These are the other steps' measured costs in that unit.
_SORTING_COST = 100  # to select, sort and decode one candidate
_SOFT_COST = 6
_METRIC_COSTS = {Metric.IOU: 1, Metric.IOS: 2, Metric.PROB_IOU: 8, Metric.ROTATED_IOU: 24}
SECONDS = 10.0  # of one call of the CPU engine


class MaskLimits(NamedTuple):
    mask_runs: int = 32_000_000

    def check_runs(self, count: int) -> None:
        check_limit("detection_masks", "a photo's masks have at least", count, "runs", "mask_runs", self.mask_runs)


class OperatorLimits(NamedTuple):
    """`comparisons` bounds a whole request, and the others each of its images."""

    boxes: int = 2_000_000
    classes: int = 32_768
    scores: int = 50_000_000  # boxes times classes
    output_values: int = 8_000_000
    comparisons: int = 10_000_000_000

    @classmethod
    def needed_by(cls, job: Job, layout: Layout) -> "OperatorLimits":
        """Return the lowest limits that admit a call."""
        return cls(
            boxes=sum(level.rows for level in job.levels),
            classes=max(level.classes for level in job.levels),
            scores=sum(level.rows * level.classes for level in job.levels),
            # An axis counts even where another is empty, so that no size is without a bound.
            output_values=sum(math.prod(filter(None, shape[1:])) for shape in output_shapes(layout, job.images)),
            comparisons=job.images * worst_case_comparisons(job, layout),
        )

    def check(self, job: Job, layout: Layout) -> None:
        """Refuse a call by its shapes, before anything is allocated for it."""
        view = job.levels[0].scores or job.levels[0].boxes
        tensor = view.operand.name if view else "inputs"
        for name, count, limit in zip(self._fields, self.needed_by(job, layout), self, strict=True):
            subject = "at worst the request has" if name == "comparisons" else "an image has"
            check_limit(tensor, subject, count, name.replace("_", " "), name, limit)

    def check_classes(self, count: int) -> None:
        check_limit("inputs", "an image has", count, "classes", "classes", self.classes)

    def check_outputs(self, parameter: str, job: Job, layout: Layout) -> None:
        """Refuse a config whose padded outputs alone are over the limit."""
        count = self.needed_by(job, layout).output_values
        check_limit(
            f"parameter '{parameter}'",
            "even a tiny image has",
            count,
            "output values",
            "output_values",
            self.output_values,
        )


Limits = TypeVar("Limits", PhotoLimits, MaskLimits, OperatorLimits)


def read_seconds(config: ModelConfig) -> float:
    seconds = config.parameter("limit_seconds", float, SECONDS)
    if not seconds > 0:
        raise ConfigError(f"parameter 'limit_seconds': expected a positive number, got {seconds}")
    return seconds


def worst_case_comparisons(job: Job, layout: Layout) -> int:
    """Bound the work of one image, whatever its values: each candidate is tested against each kept box."""
    select, suppress, limit = job.select, job.suppress, job.limit
    soft, comparisons = suppress.method.is_soft, 0
    cost = max(_METRIC_COSTS[job.metric], _SOFT_COST * soft)
    for level in job.levels:
        candidates = _least(level.rows * (1 if select.best_class_only else level.classes), select.top_k)
        if suppress.method is Method.NONE or layout.placement is Placement.EVERY_BOX:
            kept = 0
        elif soft and _lowest(select.threshold) < 0:
            kept = level.rows  # decay raises negative scores, so soft-NMS cannot stop at the limit
        elif suppress.method is Method.FAST:  # every better box suppresses: on average, half of a group
            kept = (level.rows if suppress.grouping is Grouping.CLASS else candidates) // 2
        elif suppress.grouping is Grouping.CLASS:
            kept = _least(level.rows, limit.per_image, limit.per_class)
        elif limit.per_class is not None and limit.per_class < layout.capacity:
            kept = candidates  # a box beyond its class's limit still suppresses
        else:
            kept = _least(candidates, limit.per_image)
        comparisons += candidates * (_SORTING_COST + cost * min(kept, candidates))
    return comparisons


def _lowest(threshold: float | tuple[float | None, ...] | None) -> float:
    thresholds = threshold if isinstance(threshold, tuple) else (threshold,)
    return min(-math.inf if each is None else each for each in thresholds)


def _least(count: int, *limits: int | None) -> int:
    return min([count, *(limit for limit in limits if limit is not None)])


def read_limits(config: ModelConfig, kind: type[Limits]) -> Limits:
    limits = {name: config.parameter(f"limit_{name}", int, default) for name, default in kind._field_defaults.items()}
    for name, limit in limits.items():
        if limit <= 0:
            raise ConfigError(f"parameter 'limit_{name}': expected a positive integer, got {limit}")
    return kind(**limits)
