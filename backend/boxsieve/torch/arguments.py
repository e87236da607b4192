"""A public function's arguments on their way to its custom op, which takes only tensors for arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from boxsieve.core.errors import BadTypeError
from boxsieve.ops.operator import Operator
from boxsieve.ops.torch_tensors import EXPECTED, NeedsDispatcher, expect_plain_memory, tensors_in


def wrapper_tensors(arguments: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors that stand for others, with their arguments' names. Refuse those that nothing can read."""
    wrappers = []
    for name, value in arguments.items():
        for tensor in tensors_in(torch, value):
            try:
                expect_plain_memory(torch, tensor, name)
            except NeedsDispatcher:
                wrappers.append((name, tensor))
    return wrappers


def is_all_fake(arguments: Mapping[str, Any]) -> bool:
    """Then a tracer is at work, and it expects torch's own exceptions."""
    return all(is_fake(tensor) for value in arguments.values() for tensor in tensors_in(torch, value))


def kind_of(wrapper: torch.Tensor) -> str:
    return "a wrapper, as of torch.vmap" if type(wrapper) is torch.Tensor else f"a {type(wrapper).__name__}"


def with_tensors(operator: Operator[Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    converted = dict(arguments)
    for name, value in arguments.items():
        if name in operator.tensors and value is not None:
            converted[name] = _as_tensor(name, value)
        elif name in operator.level_tensors:
            if not isinstance(value, list | tuple):
                raise BadTypeError(name, f"expected a list with one array per level, got {type(value).__name__}")
            converted[name] = [_as_tensor(name, level) for level in value]
        else:
            _refuse_subclasses(name, value)
    return converted


def _refuse_subclasses(name: str, value: Any) -> None:
    """torch itself reads a parameter, or a row of a list, and it does not check what a wrapper holds."""
    for _, wrapper in wrapper_tensors({name: value}):
        if type(wrapper) is not torch.Tensor and not is_fake(wrapper):
            raise BadTypeError(name, f"{EXPECTED}, got {kind_of(wrapper)}")


def _as_tensor(name: str, array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if any(True for _ in tensors_in(torch, array)):  # a tracer must see them, or it keeps their values as constants
        _refuse_subclasses(name, array)
        return torch.stack([_as_tensor(name, item) for item in array])
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    return torch.tensor(np.array(array))  # torch takes no negative strides
