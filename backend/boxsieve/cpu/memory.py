"""Typed pointers for Numba, and the workspace that all scratch memory comes from."""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.lanes import LANES, Typed
from boxsieve.cpu.protocol import WorkspaceFull

Pointer: TypeAlias = Any  # `p[i]` reads or writes an element, and `p + i` moves by elements
Record: TypeAlias = Any

ALIGNMENT = 64
_INT64 = ir.IntType(64)


class _PointerType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"pointer to {element}")


@register_model(_PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _PointerType) -> None:
        super().__init__(manager, kind, _INT64)


def _element_type(kind: Any) -> Any:
    """Accept a NumPy scalar type, a structured dtype, or `LANES`."""
    return kind.dtype if isinstance(kind, types.DType) else kind.instance_type


def _size(context: Any, element: Any) -> Any:
    return _INT64(context.get_abi_sizeof(context.get_data_type(element)))


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.add(values[0], builder.mul(index, _size(context, signature.args[0].element)))


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data_type = context.get_data_type(signature.args[0].element)
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.gep(builder.inttoptr(values[0], data_type.as_pointer()), [index])


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _element(context, builder, signature, values), align=1)


def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    element = signature.args[0].element
    value = context.cast(builder, values[2], signature.args[2], element)
    context.pack_value(builder, element, value, _element(context, builder, signature, values), align=1)
    return context.get_dummy_value()


type_callable(operator.getitem)(lambda _: lambda p, index: p.element if isinstance(p, _PointerType) else None)
type_callable(operator.setitem)(lambda _: lambda p, index, value: types.none if isinstance(p, _PointerType) else None)
type_callable(operator.add)(lambda _: lambda p, index: p if isinstance(p, _PointerType) else None)
lower_builtin(operator.getitem, _PointerType, types.Integer)(_load)
lower_builtin(operator.setitem, _PointerType, types.Integer, types.Any)(_store)
lower_builtin(operator.add, _PointerType, types.Integer)(_advance)


def _same_value(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return values[0]


@intrinsic
def pointer(typing_context: Any, address: Any, kind: Any) -> Typed:
    """Point at an address, or where another pointer does."""
    source = address if isinstance(address, _PointerType) else types.int64
    return _PointerType(_element_type(kind))(source, kind), _same_value


@intrinsic
def address_of(typing_context: Any, target: Any) -> Typed:
    return types.int64(target), _same_value


@intrinsic
def reinterpret(typing_context: Any, value: Any, kind: Any) -> Typed:
    """Read the same bits as another type of the same size."""
    result = _element_type(kind)
    return result(value, kind), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@intrinsic
def lowest_bit(typing_context: Any, value: Any) -> Typed:
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(values[0], ir.IntType(1)(0))


@intrinsic
def bit_count(typing_context: Any, value: Any) -> Typed:
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(values[0])


@intrinsic
def bit_length(typing_context: Any, value: Any) -> Typed:
    """Of a value read as unsigned."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(_INT64(64), builder.ctlz(values[0], ir.IntType(1)(0)))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(typing_context: Any, target: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            function, [builder.inttoptr(values[0], byte_pointer), int32(0), int32(3), int32(1)]
        )  # read, keep, data
        return context.get_dummy_value()

    return types.none(target), emit


@inlined
def lanes_at(floats: Pointer) -> Pointer:
    return pointer(floats, LANES)


@inlined
def reserve(workspace: Record, end: int) -> None:
    if end > workspace.peak:
        workspace.peak = end
        if end > workspace.end:
            raise WorkspaceFull


@inlined
def take(workspace: Record, count: int, kind: Any) -> Pointer:
    start = pointer(workspace.top, kind)
    workspace.top = (address_of(start + count) + ALIGNMENT - 1) & -ALIGNMENT
    reserve(workspace, workspace.top)
    return start


@inlined
def take_zeros(workspace: Record, count: int, kind: Any) -> Pointer:
    start = take(workspace, count, kind)
    for index in range(count):
        start[index] = 0
    return start
