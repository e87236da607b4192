"""An operator with the settings of one model. Whatever is wrong with a config is found here, at load."""

import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from boxsieve.core.engine import Array, Space
from boxsieve.core.errors import BadValueError, ConfigError, RefusalError
from boxsieve.core.job import Job, Layout, Limit
from boxsieve.core.plan import Plan
from boxsieve.cpu.spaces import NUMPY
from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import Call, Operator
from boxsieve.ops.request_parameters import ClassIds, read_overrides
from boxsieve.steps.limits import OperatorLimits, read_limits, read_seconds
from boxsieve.steps.model_config import CLASS_NAMES, ModelConfig, TensorConfig
from boxsieve.steps.operator_settings import check_thresholds, configured
from boxsieve.steps.step import Request
from boxsieve.steps.tensors import FP16, FP32, INT32, SERVED, TensorSpec, inputs_of, small_request

_INPUT_TYPES = {FP32: "float32", FP16: "float16", "TYPE_FP64": "float64", INT32: "int32", "TYPE_INT64": "int64"}
_MOST_CLASSES_WITH_FEWER_BOXES = 256  # a hand-made input may be so; a real head has more boxes than classes


class _LimitedOperator(Operator[Any]):
    """Only calls within the limits get a plan, and plans are cached, so known shapes cost no check."""

    def __init__(self, operator: Operator[Any], limits: OperatorLimits) -> None:
        super().__init__(operator.describe, operator.tensors, operator.level_tensors)
        self._limits = limits

    def trace(self, arguments: Mapping[str, Any], **options: Any) -> tuple[Job, Layout]:
        traced = super().trace(arguments, **options)
        self._limits.check(*traced)
        return traced


class OperatorModel:
    def __init__(self, config: ModelConfig) -> None:
        name = config.parameter("operator", str)
        self._config, self._operator, self._served = config, configured(OPERATORS[name], config), SERVED[name]
        self._limits, self.limit_seconds = read_limits(config, OperatorLimits), read_seconds(config)
        self._limited = _LimitedOperator(self._operator, self._limits)
        self._ignores_request_parameters = config.parameter("ignore_request_parameters", bool, False)
        names = (config.fused_in or config).parameter(CLASS_NAMES, list, [])
        self._class_ids = ClassIds([str(each) for each in names], self._limits.classes)
        self._constants = {
            key: value
            for key, kind in self._served.constants.items()
            if (value := config.parameter(key, kind, None)) is not None
        }
        self._keywords = self._read_keywords()
        config.reject_unread_parameters()
        check_thresholds(self._operator, self._keywords)

        self._settings = self._keywords | self._constants
        self._needs_anchors = "anchors" in self._served.constants and "anchors" not in self._constants
        self._counts_its_classes = name == "yolo_nms" and not self._keywords["nc"]
        self._check_output_limit()
        self._check_anchors()
        self._inputs = inputs_of(name, self._settings)
        self._check_inputs()
        self._check_outputs(self._served.outputs(self._settings))
        self.bulk_inputs = frozenset(tensor.name for tensor in self._inputs if tensor.is_bulk)
        self._levels = {
            key: [f"{key}_{level}" for level in range(len(self._constants["anchors"]))]
            for key in self._operator.level_tensors
            if key not in self._constants
        }
        self._fixed_arguments: dict[Space, dict[str, Any]] = {}

    def prepare(self, request: Request, space: Space) -> Call:
        """Check a request against the operator and the limits. Raises a `RefusalError` to refuse it."""
        overrides = read_overrides({} if self._ignores_request_parameters else request.parameters, self._class_ids)
        try:
            call = self._limited.prepare(self._arguments(request.tensors, space), overrides=overrides, space=space)
        except RefusalError as refusal:
            raise self._in_served_terms(refusal) from None
        if self.may_be_transposed(call) and call.plan.job.levels[0].classes > _MOST_CLASSES_WITH_FEWER_BOXES:
            raise _transposed(call, "")
        return call

    def may_be_transposed(self, call: Call) -> bool:
        """Without `nc` any shape is a YOLO head, and a transposed one would have its boxes read as scores."""
        level = call.plan.job.levels[0]
        return self._counts_its_classes and level.classes + 4 > level.rows

    def sample_call(self, space: Space) -> Call:
        """Return a call on two tiny images, which proves the keywords and reaches the kernels that they need."""
        sizes, declared = self._served.sample(self._settings), self._config.inputs
        random, tensors = np.random.default_rng(0), {}
        for tensor in self._inputs:
            if tensor.name in declared and tensor.name not in self._constants:
                shape = (2, *tensor.sized(sizes))
                values = random.random(shape) if tensor.is_bulk else np.ones(shape)
                tensors[tensor.name] = values.astype(_INPUT_TYPES[declared[tensor.name].data_type])
        call = self._operator.prepare(self._arguments(tensors, space), space=space)
        job, limit = call.plan.job, self._served.limit
        if limit and job.limit == Limit():
            raise ConfigError(f"parameter '{limit}': expected it to apply, but an IoU threshold of 0 turns it off")
        self._limits.check_outputs(limit or "operator", job, call.plan.layout)
        return call

    def check_declared_sizes(self) -> None:
        """Refuse a config whose fixed sizes do not fit each other, its parameters or its limits."""
        declared = self._config.inputs
        needed = [
            tensor
            for tensor in self._inputs
            if tensor.name in declared
            and (not declared[tensor.name].optional or (tensor.name == "anchors" and self._needs_anchors))
        ]
        request = small_request(needed, declared, self._served.sample(self._settings))
        try:
            plan = self._plan_for(request.shapes)
            if request.is_exact:
                self._limits.check(plan.job, plan.layout)
            elif (classes := max(level.classes for level in plan.job.levels)) > 2:  # a sample never has fewer
                self._limits.check_classes(classes)
        except RefusalError as refusal:
            if request.is_telling or refusal.argument in self._keywords:
                raise ConfigError(f"no request could be served: {self._in_served_terms(refusal)}") from None

    def limits_needed(self, shapes: Mapping[str, tuple[int, ...]]) -> OperatorLimits:
        """Check inputs of these shapes against the operator, without allocating them."""
        plan = self._plan_for(shapes)
        return OperatorLimits.needed_by(plan.job, plan.layout)

    def _plan_for(self, shapes: Mapping[str, tuple[int, ...]]) -> Plan:
        tensors = {
            name: np.broadcast_to(np.ones((), _INPUT_TYPES[self._config.inputs[name].data_type]), shape)
            for name, shape in shapes.items()
        }
        return self._operator.prepare(self._arguments(tensors, NUMPY), space=NUMPY).plan

    def _in_served_terms(self, refusal: RefusalError) -> RefusalError:
        """The operator may blame a keyword for not fitting the arrays, but a client can only change those."""
        if refusal.argument in self._keywords:
            inputs = " and ".join(name for name in self._config.inputs if name in self.bulk_inputs)
            return BadValueError(inputs, f"the sizes do not fit the model's parameter {refusal}")
        for key, names in self._levels.items():
            for level, name in enumerate(names):
                if refusal.argument == f"{key}[{level}]":
                    return type(refusal)(name, refusal.reason)
        return refusal

    def _arguments(self, tensors: Mapping[str, Array], space: Space) -> dict[str, Any]:
        if space not in self._fixed_arguments:
            self._fixed_arguments[space] = self._bind_constants(space)
        arguments = {**self._fixed_arguments[space], **tensors}
        for key, names in self._levels.items():
            arguments[key] = [arguments.pop(name) for name in names]
        if "anchors" in tensors:
            arguments.pop("anchor_strides", None)  # they belong to the config's anchors
        elif self._needs_anchors:
            raise BadValueError("anchors", "expected this input, since the model's config has no anchors")
        return arguments

    def _bind_constants(self, space: Space) -> dict[str, Any]:
        """Keywords at their defaults are left out, since `prepare` pays for each argument."""
        arguments = {key: value for key, value in self._keywords.items() if key in self._config.parameters}
        for key, value in self._constants.items():
            if key in self._operator.level_tensors:
                arguments[key] = [space.adopt(_array(key, level)) for level in value]
            else:
                arguments[key] = space.adopt(_array(key, value))
        return arguments

    def _read_keywords(self) -> dict[str, Any]:
        kinds = typing.get_type_hints(self._operator.describe)
        return {
            key: self._config.parameter(key, kinds[key], *([] if each.default is each.empty else [each.default]))
            for key, each in self._operator.signature.parameters.items()
            if key not in (*self._operator.tensors, *self._operator.level_tensors)
        }

    def _check_output_limit(self) -> None:
        if (key := self._served.limit) is None:
            return
        rows = self._keywords[key]
        if rows is None or rows <= 0:
            raise ConfigError(f"parameter '{key}': expected a positive limit, since outputs are padded, got {rows}")

    def _check_anchors(self) -> None:
        has_anchors = "anchors" in self._constants
        if self._needs_anchors and "anchors" not in self._config.inputs:
            raise ConfigError("parameter 'anchors' is missing: expected base anchors, as a list of boxes")
        if "anchor_strides" in self._keywords and has_anchors != (self._keywords["anchor_strides"] is not None):
            raise ConfigError("parameters 'anchors' and 'anchor_strides': expected both or neither")
        for key, value in self._constants.items():
            if not value:
                raise ConfigError(f"parameter '{key}': expected a list that is not empty")

    def _check_inputs(self) -> None:
        declared = self._config.inputs
        _check_names("input", declared, self._inputs)
        for tensor in self._inputs:
            if not tensor.optional and (tensor.name not in declared or declared[tensor.name].optional):
                raise ConfigError(f"input '{tensor.name}': expected it in the config, and not optional")
        for name, given in declared.items():
            if given.data_type not in _INPUT_TYPES:
                raise ConfigError(f"input '{name}': expected one of {', '.join(_INPUT_TYPES)}, got {given.data_type}")

    def _check_outputs(self, outputs: tuple[TensorSpec, ...]) -> None:
        _check_names("output", self._config.outputs, outputs)
        for tensor in outputs:
            given = self._config.outputs.get(tensor.name)
            if given and not given.agrees_with(TensorConfig(tensor.data_type, tuple(tensor.dims))):
                raise ConfigError(
                    f"output '{tensor.name}': expected {tensor.data_type} {tensor.dims} with these parameters, "
                    f"got {given.data_type} {list(given.dims)}"
                )


def check_not_transposed(call: Call, scores: np.ndarray) -> None:
    if (best := scores.max(initial=0)) > 1:
        raise _transposed(call, f", with a score of {best:g}")


def _transposed(call: Call, evidence: str) -> BadValueError:
    level = call.plan.job.levels[0]
    return BadValueError(
        "prediction",
        f"it looks transposed, since it reads as {level.rows} boxes of {level.classes} classes{evidence}: "
        "swap its last two axes, or state the number of classes as the model's parameter nc",
    )


def _array(parameter: str, values: tuple[Any, ...]) -> np.ndarray:
    if len({np.shape(row) for row in values}) != 1:
        raise ConfigError(f"parameter '{parameter}': expected boxes of one length, got {values}")
    return np.array(values, np.float32)


def _check_names(side: str, declared: Mapping[str, object], tensors: tuple[TensorSpec, ...]) -> None:
    known = [tensor.name for tensor in tensors]
    for name in declared:
        if name not in known:
            raise ConfigError(f"unknown {side} '{name}': expected one of {', '.join(known)}")
