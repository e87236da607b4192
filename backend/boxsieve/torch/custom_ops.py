"""Every operator as two `torch.library` ops: `boxsieve::NAME` and `boxsieve::padded_NAME`.

Schema and shape function both come from the operator's own description, so a new operator needs no code here.
"""

from collections.abc import Mapping
from typing import Any

import torch

from boxsieve.core.errors import BadTypeError, BoxsieveError, RefusalError
from boxsieve.core.job import Placement, output_shapes
from boxsieve.core.operand import DTYPES_BY_NAME, Operand
from boxsieve.ops import OPERATORS, tvm
from boxsieve.ops.operator import Operator, freeze, run_alone
from boxsieve.ops.torch_tensors import EXPECTED, tensors_in
from boxsieve.torch.arguments import is_all_fake, kind_of, with_tensors, wrapper_tensors
from boxsieve.torch.schema import schema_arguments, schema_text

_LIBRARY = torch.library.Library("boxsieve", "DEF")
# Where a parameter picks the result's type, the number of outputs tells which.
_RESULTS_BY_LENGTH = {
    ("tvm_nms", 2): tvm.TvmIndices,
    ("tvm_all_class_nms", 2): tvm.AllClassOnnx,
    ("tvm_all_class_nms", 3): tvm.AllClassTensorFlow,
}


class CustomOp:
    """The op takes every argument of the operator, in order, and returns a list of tensors."""

    def __init__(self, operator: Operator[Any], padded: bool) -> None:
        self._operator, self._padded = operator, padded
        self._arguments = schema_arguments(operator)
        parameters = operator.signature.parameters
        self._defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        name = f"padded_{operator.name}" if padded else operator.name
        _LIBRARY.define(f"{name}({schema_text(operator)}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # outputs carry no gradient
        torch.library.register_fake(f"boxsieve::{name}", self.empty_outputs, lib=_LIBRARY)
        self.overload = getattr(torch.ops.boxsieve, name).default

    def encode(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Turn the keyword arguments of the public function into the op's."""
        given = {**self._defaults, **arguments}
        if unknown := [name for name in given if name not in self._arguments]:
            raise TypeError(f"{self._operator.name}() got an unexpected keyword argument {unknown[0]!r}")
        if missing := [name for name in self._arguments if name not in given]:
            raise TypeError(f"{self._operator.name}() missing required argument {missing[0]!r}")
        return [None if given[name] is None else each.encode(given[name]) for name, each in self._arguments.items()]

    def __call__(self, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        """Call the op with the keyword arguments of the public function."""
        if torch.compiler.is_dynamo_compiling():
            return self.overload(*self.encode(arguments))
        wrappers, converted = wrapper_tensors(arguments), None
        try:
            converted = with_tensors(self._operator, arguments)
            return self.overload(*self.encode(converted))
        except (RefusalError, BoxsieveError, MemoryError):
            raise
        except Exception as error:  # each kind of tensor has its own way to say that it does not know the op
            if not wrappers or (converted and is_all_fake(converted)):
                raise
            name, tensor = wrappers[0]
            reason = f"{EXPECTED}, or that passes custom ops on, got {kind_of(tensor)}"
            raise BadTypeError(name, reason) from error

    def _decode(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """torch leaves out the last values where they equal the schema's defaults."""
        return {
            name: None if value is None else argument.decode(value)
            for (name, argument), value in zip(self._arguments.items(), values, strict=False)
        }

    @torch.compiler.disable  # after a graph break, the compiler would go on to trace the engine's Python
    def run_untraced(self, arguments: Mapping[str, Any]) -> Any:
        return run_alone(self._operator.prepare(arguments, padded=self._padded))

    def _run(self, *values: Any) -> list[torch.Tensor]:
        result = self.run_untraced(self._decode(values))
        return list(result) if isinstance(result, tuple) else [result]

    def empty_outputs(self, *values: Any) -> list[torch.Tensor]:
        """The shape function: check the op's arguments and make its outputs, reading no data."""
        devices = []

        def operand(name: str, tensor: torch.Tensor) -> Operand:
            devices.append(tensor.device)
            dtype = str(tensor.dtype).removeprefix("torch.")
            if dtype not in DTYPES_BY_NAME:
                raise TypeError(f"{name}: expected an array of {', '.join(DTYPES_BY_NAME)}, got {dtype}")
            # Strides have no bearing on shapes, and zeros put no condition on a dynamic size.
            return Operand(name, 0, tuple(tensor.shape), (0,) * tensor.ndim, DTYPES_BY_NAME[dtype])

        symbolic: dict[str, Any] = {}
        for name, value in self._decode(values).items():
            if name in self._operator.level_tensors:
                symbolic[name] = [operand(f"{name}[{index}]", each) for index, each in enumerate(value)]
            else:
                symbolic[name] = operand(name, value) if isinstance(value, torch.Tensor) else freeze(name, value)
        job, layout = self._operator.trace(symbolic, padded=self._padded)
        total = torch.library.get_ctx().new_dynamic_size() if layout.placement is Placement.TRIMMED else 0
        device = next((each for each in devices if each.type != "cpu"), devices[0])  # as in `common_space`
        return [
            torch.empty(shape, dtype=getattr(torch, output.dtype.name.lower()), device=device)
            for shape, output in zip(output_shapes(layout, job.images, total), layout.outputs, strict=True)
        ]


CUSTOM_OPS = {(name, padded): CustomOp(each, padded) for name, each in OPERATORS.items() for padded in (False, True)}


def call_custom_op(name: str, padded: bool, result: Any, arguments: Mapping[str, Any]) -> Any:
    """Stand in for a public function while torch watches, or for tensors that only it can read.

    `result` is that function's return type.
    """
    op = CUSTOM_OPS[name, padded]
    if not any(True for value in arguments.values() for _ in tensors_in(torch, value)):
        return op.run_untraced(arguments)
    outputs = op(arguments)
    if len(outputs) == 1:
        return outputs[0]
    return _RESULTS_BY_LENGTH.get((name, len(outputs)), result)(*outputs)
