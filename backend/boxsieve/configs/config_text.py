"""Writing a config.pbtxt from plain Python data."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from boxsieve.core.files import replacing
from boxsieve.steps.model_config import parameter_text

_ENUM_FIELDS = frozenset({"data_type", "format", "kind", "timeout_action"})
_MAP_FIELDS = frozenset({"input_map", "output_map", "metric_tags", "cc_model_filenames"})
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {ord('"'): '\\"', ord("\\"): "\\\\"}
_LINE_WIDTH = 120


def render(config: Mapping[str, Any]) -> str:
    """Return the text of a model's config.pbtxt.

    A dict is a message, a list is a repeated field, and None is left out. Enumerations are strings, such
    as "TYPE_FP32". `input_map` and `output_map` are dicts of names. `parameters` is a dict of plain values:
    a string is written as it is, and anything else as JSON.
    """
    return "".join(f"{line}\n" for line in _lines(config))


def write_model(repository: Path, config: Mapping[str, Any]) -> Path:
    """Write a model's config and its empty version folder, and return the model's folder."""
    folder = repository / str(config["name"])
    (folder / "1").mkdir(parents=True, exist_ok=True)
    with replacing(folder / "config.pbtxt") as new:
        new.write_text(render(config), encoding="utf-8")
    return folder


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for field, value in message.items():
        if value is None:
            continue
        if field == "parameters":
            value = [{"key": key, "value": {"string_value": parameter_text(each)}} for key, each in value.items()]
        elif field in _MAP_FIELDS:
            value = [{"key": key, "value": each} for key, each in value.items()]

        if isinstance(value, Mapping):
            yield from _block(field, value)
        elif not isinstance(value, list | tuple):
            yield f"{field}: {_scalar(field, value)}"
        elif all(isinstance(each, Mapping) for each in value):
            for each in value:
                yield from _block(field, each)
        else:
            yield f"{field}: [{', '.join(_scalar(field, each) for each in value)}]"


def _block(field: str, message: Mapping[str, Any]) -> list[str]:
    lines = list(_lines(message))
    joined = " ".join([field, "{", *(line.strip() for line in lines), "}"])
    # A map entry stays on one line, however long its value.
    if len(joined) <= _LINE_WIDTH or "key" in message or "string_value" in message:
        return [joined]
    return [f"{field} {{", *(f"  {line}" for line in lines), "}"]


def _scalar(field: str, value: object) -> str:
    if field in _ENUM_FIELDS:
        if not (isinstance(value, str) and value.isidentifier()):
            raise ValueError(f"{field}: expected the name of a constant, such as TYPE_FP32, got {value!r}")
        return value
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, int | float):
        return json.dumps(value)
    raise TypeError(f"{field}: expected a string, a number or a boolean, got {type(value).__name__}")
