"""Argument checks. Each error names the argument, what was expected and what came."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from boxsieve.core.errors import BadTypeError, BadValueError
from boxsieve.core.operand import DType, Operand, View
from boxsieve.core.rules import to_float32

ValueCheck = tuple[Operand, Callable[[np.ndarray], None]]


@functools.cache
def _axes(pattern: str) -> list[tuple[int, str]]:
    """Read "N,4A,2" as (factor, letters) per axis."""
    axes = [(axis, axis.lstrip("0123456789")) for axis in pattern.split(",")]
    return [(int(axis.removesuffix(letters) or 1), letters) for axis, letters in axes]


def _fits(shape: tuple[int, ...], pattern: str, known: dict[str, int]) -> bool:
    axes = _axes(pattern)
    if len(axes) != len(shape):
        return False
    for size, (factor, letters) in zip(shape, axes, strict=True):
        if all(letter in known for letter in letters) and size != factor * math.prod(known[each] for each in letters):
            return False
    return True


def expect_shape(operand: Operand | None, *patterns: str, name: str = "array", **known: int) -> str:
    """Return the first pattern that fits. Letters that are not `known` fit any size."""
    if operand is None:
        raise BadTypeError(name, "expected an array, got None")
    for pattern in patterns:
        if _fits(operand.shape, pattern, known):
            return pattern
    sizes = ", ".join(f"{letter}={size}" for letter, size in known.items() if any(letter in each for each in patterns))
    expected = " or ".join(f"[{pattern}]" for pattern in patterns) + (f" with {sizes}" if sizes else "")
    raise BadValueError(operand.name, f"expected shape {expected}, got [{','.join(map(str, operand.shape))}]")


def expect_floats(*operands: Operand | None) -> None:
    for operand in operands:
        if operand is not None and operand.dtype >= DType.INT32:
            raise BadTypeError(operand.name, f"expected floating-point values, got {operand.dtype.name.lower()}")


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value  # ONNX's scalars have shape [1]


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadTypeError(name, f"expected a number, got {value!r}")
    if not low <= value <= high:
        bounds = (
            "" if low == -math.inf else f" of at least {low:g}" if high == math.inf else f" from {low:g} to {high:g}"
        )
        raise BadValueError(name, f"expected a number{bounds}, got {value!r}")
    return float(value) if abs(value) < 1e38 else to_float32(max(min(value, sys.float_info.max), -sys.float_info.max))


def positive(name: str, value: Any) -> float:
    if not 0 < to_float32(checked := number(name, value)) < math.inf:
        raise BadValueError(name, f"expected a finite number above 0, got {value!r}")
    return checked


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise BadTypeError(name, f"expected an integer, got {value!r}")
    if not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise BadValueError(name, f"expected an integer {bounds}, got {value}")
    return value


def positive_or_none(name: str, value: Any) -> int | None:
    """For limits where 0 or less means none."""
    checked = integer(name, value)
    return checked if checked > 0 else None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise BadTypeError(name, f"expected True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, *options: object) -> None:
    if value not in options:
        raise BadValueError(name, f"expected {' or '.join(map(repr, options))}, got {value!r}")


def numbers(name: str, values: Any, count: int, check: Callable[[str, Any], float] = number) -> tuple[float, ...]:
    if not isinstance(values, tuple) or len(values) != count:
        got = f"{len(values)} values" if isinstance(values, tuple) else repr(values)
        raise BadValueError(name, f"expected {count} numbers, got {got}")
    return tuple(check(name, value) for value in values)


def class_thresholds(
    name: str, value: Any, classes: int, low: float = -math.inf, high: float = math.inf
) -> float | tuple[float, ...]:
    """One threshold for all, or one per column of the scores."""
    check = functools.partial(number, low=low, high=high)
    return numbers(name, value, classes, check) if isinstance(value, tuple) else check(name, value)


def row_counts(counts: Operand, images: int, rows: int) -> tuple[View, ValueCheck]:
    """How many leading rows of each image are real."""
    expect_shape(counts, "N", "N,1", N=images)

    def check(values: np.ndarray) -> None:
        for count in values.ravel().tolist():
            if not 0 <= count <= rows or count % 1:
                raise BadValueError(counts.name, f"expected whole numbers from 0 to {rows}, got {count}")

    return counts.without_unit_axes(1).view("n"), (counts, check)


def image_sizes(info: Operand) -> ValueCheck:
    """Rows of (height, width), or of (height, width, scale)."""

    def check(values: np.ndarray) -> None:
        for row in values.tolist():
            if not (0 <= row[0] < math.inf and 0 <= row[1] < math.inf):
                raise BadValueError(info.name, f"expected a finite height and width of at least 0, got {row}")
            if len(row) > 2 and not 0 < row[2] < math.inf:
                raise BadValueError(info.name, f"expected a finite scale above 0, got {row}")

    return info, check
