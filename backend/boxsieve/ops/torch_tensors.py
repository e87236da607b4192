"""Which torch tensors an engine may read by address, and when a call must go through torch's dispatcher instead."""

import sys
from collections.abc import Iterator
from typing import Any

from boxsieve.core.errors import BadTypeError

EXPECTED = "expected a tensor that owns its memory"
_DEEPEST_LIST = 6  # a list of levels, and more axes than any operator takes


class NeedsDispatcher(BadTypeError):
    """A tensor that stands for others, as fake, functional and distributed ones do. The custom op may serve it."""


def torch_is_watching() -> bool:
    """Tracers, transforms and dispatch modes cannot follow raw addresses, and change what `torch.empty` returns."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_compiling():  # first, since the compiler cannot trace the rest
        return True
    state = torch._C
    return (
        state._is_tracing()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or (
            state._len_torch_function_stack()  # three times cheaper than the test that it guards
            and state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)
        )
    )


def expect_plain_memory(torch: Any, tensor: Any, name: str | None = None) -> None:
    """Refuse a tensor whose address and strides do not lead to its values."""
    kind = type(tensor)
    if kind is not torch.Tensor:
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise NeedsDispatcher(name, f"{EXPECTED}, got a {kind.__name__}")
        if torch.nn.parameter.is_lazy(tensor):
            raise BadTypeError(name, f"expected a tensor with values, got an {kind.__name__}")
    if tensor.is_nested or tensor.is_neg():
        raise BadTypeError(name, "expected a dense tensor, got a nested one or a lazily negated view")
    try:
        storage = tensor.untyped_storage()
        size = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        if tensor.layout is not torch.strided:
            raise BadTypeError(name, f"expected a dense tensor, got one of layout {tensor.layout}") from None
        raise NeedsDispatcher(name, f"{EXPECTED}, got a wrapper or a lazy one") from None
    if not size and tensor.is_meta:
        raise BadTypeError(name, "expected an array on the CPU or a CUDA device, got one on meta")
    if needed := tensor.nbytes:
        if not tensor.is_contiguous():
            last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
            needed = (last + 1) * tensor.itemsize
        if offset := tensor.storage_offset():
            needed += offset * tensor.itemsize
        if needed > size:
            raise BadTypeError(name, f"{EXPECTED}, got one with {size} of {needed} bytes")


def tensors_in(torch: Any, value: Any, depth: int = _DEEPEST_LIST) -> Iterator[Any]:
    """Yield the value if it is a tensor, else the tensors in its nested lists."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            if type(item) is not float:
                yield from tensors_in(torch, item, depth - 1)
