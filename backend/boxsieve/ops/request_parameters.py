"""The three parameters that every operator model takes with a request. Others are ignored."""

import math
from collections.abc import Mapping
from typing import Any

from boxsieve.core.errors import BadValueError
from boxsieve.ops.operator import Overrides

_RANGES = {
    "score_threshold": (-math.inf, math.inf, "a finite number"),
    "iou_threshold": (0, 1, "a number from 0 to 1"),
    "max_detections": (0, math.inf, "a whole number that is not negative"),
}


def read_overrides(parameters: Mapping[str, Any]) -> Overrides | None:
    values: dict[str, Any] = {name: _number(name, parameters[name]) for name in _RANGES if name in parameters}
    return Overrides(**values) if values else None


def _number(name: str, value: Any) -> float:
    low, high, expected = _RANGES[name]
    try:
        number = float(value)  # strings too, since perf_analyzer has no float type
    except ValueError:
        number = math.nan
    if math.isfinite(number) and low <= number <= high and not isinstance(value, bool):
        if name != "max_detections":
            return number
        if number.is_integer():
            return int(number)
    raise BadValueError(f"request parameter '{name}'", f"expected {expected}, got {value!r:.80}")
