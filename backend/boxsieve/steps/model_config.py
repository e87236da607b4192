"""A loaded model's configuration, as a step's constructor receives it."""

import difflib
import json
import math
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from boxsieve.core.errors import ConfigError

CUDA_POOL_PARAMETER = "cuda_pool_mb"
CLASS_NAMES = "class_names"
ATTACHED = "attached"
# An output whose name ends so repeats another. Triton drops an ensemble's step by counting its unwanted outputs, and
# miscounts one that both clients and later steps read: the request then fails as a "deadlock". So each gets its own.
ONWARD = ".onward"
REVISION = "revision"  # a parameter, and an output too, since a response's parameters do not leave an ensemble
# Others read these: the server that loads the model, and its clients.
_NOT_FOR_STEPS = frozenset(
    {"FORCE_CPU_ONLY_INPUT_TENSORS", "EXECUTION_ENV_PATH", CUDA_POOL_PARAMETER, CLASS_NAMES, REVISION, ATTACHED}
)
_REQUIRED: Any = object()
_WORDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list", type(None): "null"}


class TensorConfig(NamedTuple):
    """`dims` leaves out the batch axis, and -1 stands for any size. `data_type` is Triton's, such as TYPE_FP32."""

    data_type: str
    dims: tuple[int, ...]
    optional: bool = False

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data_type.removeprefix("TYPE_").replace("FP", "FLOAT").replace("STRING", "OBJECT").lower())

    def agrees_with(self, other: "TensorConfig") -> bool:
        if self.data_type != other.data_type or len(self.dims) != len(other.dims):
            return False
        return all(a == b or -1 in (a, b) for a, b in zip(self.dims, other.dims, strict=True))

    def __str__(self) -> str:
        return f"{self.data_type} {list(self.dims)}"


@dataclass
class ModelConfig:
    """`parameters` holds the config's own strings. Read them with `parameter`: one that nobody reads fails the load."""

    name: str
    parameters: Mapping[str, str]
    inputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    outputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    folder: Path = Path()  # holds config.pbtxt and the version folders
    version: str = "1"
    max_batch_size: int = 1
    device_id: int | None = None  # the GPU that Triton assigned to this instance, if any
    instances: int = 1  # of this model
    server_pid: int | None = None  # of the Triton whose cores they share with its other models
    step: str = ""  # in a fused model: the step that this describes, and its folder within the version's
    fused_in: "ModelConfig | None" = None
    _known: set[str] = field(default_factory=set, init=False, repr=False)

    @classmethod
    def from_fields(cls, config: Mapping[str, Any], device_id: int | None = None) -> "ModelConfig":
        """Build one from the plain data that `config_text.render` writes."""
        parameters = {name: parameter_text(value) for name, value in config["parameters"].items()}
        inputs, outputs = tensor_configs(config["input"]), tensor_configs(config["output"])
        return cls(
            config["name"], parameters, inputs, outputs, max_batch_size=config["max_batch_size"], device_id=device_id
        )

    @property
    def version_folder(self) -> Path:
        return self.folder / self.version / self.step

    def of_step(
        self, step: str, inputs: Mapping[str, TensorConfig], outputs: Mapping[str, TensorConfig]
    ) -> "ModelConfig":
        """Return a fused model's step. It has the parameters under its name, and the model's limits as its defaults."""
        own = {name: text for name, text in self.parameters.items() if name.startswith(f"{step}.")}
        parameters = {name.removeprefix(f"{step}."): text for name, text in own.items() if name not in self._known}
        self._known.update(own)
        return replace(self, parameters=parameters, inputs=inputs, outputs=outputs, step=step, fused_in=self)

    def check_network(self, file: str, inputs: Collection[str], outputs: Collection[str]) -> None:
        if sorted(self.inputs) != sorted(inputs):
            raise ConfigError(f"expected the inputs of {file}, {sorted(inputs)}, got {sorted(self.inputs)}")
        if not set(self.outputs) <= set(outputs):
            raise ConfigError(f"expected outputs of {file}, {sorted(outputs)}, got {sorted(self.outputs)}")

    def parameter(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Read a parameter of the type `kind`, such as `int`, `Literal["a", "b"]` or `tuple[float, ...] | None`.

        Text is taken as it is, and all else as JSON. Lists come back as tuples.
        """
        self._known.add(name)
        if self.fused_in is not None and name.startswith("limit_"):
            default = self.fused_in.parameter(name, kind, default)
        if name not in self.parameters:
            if default is _REQUIRED:
                raise ConfigError(f"parameter '{name}' is missing: expected {_in_words(kind)}")
            return default
        text = self.parameters[name]
        for parse in (json.loads, str):
            try:
                return _convert(parse(text), kind)
            except (ValueError, OverflowError):
                continue
        raise ConfigError(f"parameter '{name}': expected {_in_words(kind)}, got {text!r}")

    def reject_unread_parameters(self) -> None:
        """This is called once the step is built. A step that is slow to build may call it sooner."""
        for name in self.parameters:
            if name not in self._known and name not in _NOT_FOR_STEPS:
                close = difflib.get_close_matches(name, self._known | _NOT_FOR_STEPS, 1)
                known = ", ".join(sorted(self._known))
                advice = f"did you mean '{close[0]}'?" if close else f"this model takes {known}"
                raise ConfigError(f"unknown parameter '{name}': {advice}")


def parameter_text(value: Any) -> str:
    """Return a parameter's value as `ModelConfig.parameter` reads it."""
    return value if isinstance(value, str) else json.dumps(value, default=lambda array: array.tolist())


def tensor_configs(entries: list[dict[str, Any]]) -> dict[str, TensorConfig]:
    return {
        entry["name"]: TensorConfig(entry["data_type"], tuple(map(int, entry["dims"])), bool(entry.get("optional")))
        for entry in entries
    }


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for part in parts:
            try:
                return _convert(value, part)
            except ValueError:
                continue
    elif origin is Literal:
        if any(type(value) is type(part) and value == part for part in parts):
            return value
    elif origin is not None:
        if isinstance(value, list):
            kinds = parts if _has_fixed_length(kind) else parts[:1] * len(value)
            return tuple(_convert(each, part) for each, part in zip(value, kinds, strict=True))
    elif kind is float:
        if type(value) in (int, float) and not math.isnan(value):
            return float(value)
    elif type(value) is kind:
        return value
    elif kind is bool and type(value) is int and value in (0, 1):  # as ONNX attributes write flags
        return bool(value)
    raise ConfigError(value)


def _has_fixed_length(kind: Any) -> bool:
    return typing.get_origin(kind) is tuple and ... not in typing.get_args(kind)


def _in_words(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, parts))
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin is None:
        return _WORDS[kind]
    return f"[{', '.join(map(_in_words, parts))}]" if _has_fixed_length(kind) else f"[{_in_words(parts[0])}, ...]"
