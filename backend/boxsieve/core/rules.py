"""The ways in which frameworks disagree about NMS, as one small value."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

_INFINITY = np.float32(np.inf)
_LARGEST = float(np.finfo(np.float32).max)


class ScoreTest(Enum):
    """When a score passes the threshold `t`. The last two take logits and output their sigmoid."""

    ABOVE = auto()
    AT_LEAST = auto()
    LOGIT_AT_LEAST = auto()  # logit >= log(t / (1 - t))
    SIGMOID_AT_LEAST = auto()  # sigmoid(logit), rounded to float32, >= t


class IouTest(Enum):
    """When a kept box suppresses another at the threshold `t`."""

    ABOVE = auto()
    ABOVE_FLOAT64 = auto()  # `t` is not rounded to float32 first
    AT_LEAST = auto()
    NOT_AT_MOST = auto()  # as ABOVE, but a NaN IoU suppresses too


class Rules(NamedTuple):
    score_test: ScoreTest = ScoreTest.ABOVE
    iou_test: IouTest = IouTest.ABOVE
    plus_one: bool = False  # a side is x2 - x1 + 1
    order_corners: bool = False  # swapped corners are put in order for IoU, but output as given
    gaps_are_disjoint: bool = False  # boxes less than a pixel apart do not overlap, even with `plus_one`
    ties_by_class: bool = False  # equal scores go to the lower (class, row), not the lower (row, class)
    truncate_labels: bool = False  # float labels are compared as integers
    zero_iou_disables: bool = False  # an IoU threshold at or below 0 turns suppression off

    @property
    def takes_logits(self) -> bool:
        return self.score_test in (ScoreTest.LOGIT_AT_LEAST, ScoreTest.SIGMOID_AT_LEAST)

    def score_floor(self, threshold: float | None) -> float:
        """Return the lowest float32 that passes, so that engines need one test: `score >= floor`.

        Nothing passes a NaN floor.
        """
        if threshold is None:
            return -math.inf
        rounded = to_float32(threshold)
        if self.score_test is ScoreTest.AT_LEAST:
            return rounded
        if self.score_test is ScoreTest.ABOVE:
            return math.nan if rounded == math.inf else _next(rounded, _INFINITY)
        if self.score_test is ScoreTest.LOGIT_AT_LEAST:
            return -32768.0 if rounded <= 0 else _logit(rounded)
        return -math.inf if rounded <= 0 else _logit((rounded + _next(rounded, -_INFINITY)) / 2)

    def iou_bound(self, threshold: float) -> float:
        """Return the highest float32 that does not suppress, so that engines need one test: `iou > bound`."""
        rounded = to_float32(threshold)
        if self.iou_test is IouTest.AT_LEAST or (self.iou_test is IouTest.ABOVE_FLOAT64 and rounded > threshold):
            return _next(rounded, -_INFINITY)
        return rounded


def to_float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > _LARGEST else float(np.float32(value))


def _next(value: float, towards: np.float32) -> float:
    return (
        float(towards) if value == math.copysign(_LARGEST, towards) else float(np.nextafter(np.float32(value), towards))
    )


def _logit(probability: float) -> float:
    if probability >= 1:
        return math.inf if probability == 1 else math.nan
    return to_float32(math.log(probability / (1 - probability)))
