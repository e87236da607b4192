"""An operator's Python signature as the arguments of a torch schema."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_origin

from boxsieve.ops.operator import Operator


def _unchanged(value: Any) -> Any:
    return value


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, (int, float)):  # torch.compile cannot ask a dynamic number for an attribute
        return [value]
    return list(value) if isinstance(value, (list, tuple, range, set)) or getattr(value, "ndim", 0) > 0 else [value]


def _unwrap_single(values: list[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else values


def _flatten(pairs: Sequence[Sequence[float]]) -> list[float]:
    return [value for pair in pairs for value in pair]


def _pair_up(values: list[float]) -> list[list[float]]:
    return [values[start : start + 2] for start in range(0, len(values), 2)]


class Argument(NamedTuple):
    """Schemas have no unions and exported programs no nested lists, so some values travel in another form."""

    type: str
    encode: Callable[[Any], Any] = _unchanged
    decode: Callable[[Any], Any] = _unchanged


_BY_ANNOTATION: dict[object, Argument] = {
    bool: Argument("bool"),
    int: Argument("int"),
    float: Argument("float"),
    int | None: Argument("int?"),
    float | None: Argument("float?"),
    Sequence[float]: Argument("float[]", _as_list),
    Sequence[float] | None: Argument("float[]?", _as_list),
    Sequence[int] | None: Argument("int[]?", _as_list),
    float | Sequence[float]: Argument("float[]", _as_list, _unwrap_single),
    Sequence[Sequence[float]] | None: Argument("float[]?", _flatten, _pair_up),
}


def schema_arguments(operator: Operator[Any]) -> dict[str, Argument]:
    return {name: _argument(operator, parameter) for name, parameter in operator.signature.parameters.items()}


def schema_text(operator: Operator[Any]) -> str:
    """The flags and choices at the end keep their defaults, so that one more breaks no call or saved program."""
    entries, is_at_end = [], True
    for name, parameter in reversed([*operator.signature.parameters.items()]):
        is_at_end = is_at_end and isinstance(parameter.default, bool | str)
        entries.append(f"{_argument(operator, parameter).type} {name}" + f"={parameter.default!r}" * is_at_end)
    return ", ".join(reversed(entries))


def _argument(operator: Operator[Any], parameter: inspect.Parameter) -> Argument:
    if parameter.name in operator.tensors:
        return Argument("Tensor?" if parameter.default is None else "Tensor")
    if parameter.name in operator.level_tensors:
        return Argument("Tensor[]", _as_list)
    if get_origin(parameter.annotation) is Literal:
        return Argument("str")
    return _BY_ANNOTATION[parameter.annotation]
