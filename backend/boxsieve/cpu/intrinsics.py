"""Every use of Numba's and llvmlite's internals, so that a new release of either can break only this file.

It adds two types to Numba. `Lanes` are eight float32 values, so that vector code is explicit and reads like scalar
code. Arithmetic and comparisons take them and plain numbers, which are rounded to float32 first. LLVM maps them to AVX,
NEON or whatever the host has. A `Pointer` is a typed address. The last functions save and load machine code.
"""

import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import llvmlite
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, config, serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes: TypeAlias = Any
Mask: TypeAlias = Any
Pointer: TypeAlias = Any  # `p[i]` reads or writes an element, and `p + i` moves by elements
Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and its code generator

WIDTH = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_CLOCK_MONOTONIC = 1  # Linux's number for it

# The engine allocates only from its workspace, so it needs no reference counting.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
INNER_OPTIONS: dict[str, Any] = {**OPTIONS, "no_cpython_wrapper": True}  # for functions that Python never calls


class _VectorType(types.Type):
    def __init__(self, name: str, element_bits: int) -> None:
        self.element_bits = element_bits
        super().__init__(name)


LANES, MASK = _VectorType("lanes", 32), _VectorType("lane_mask", 1)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = ir.FloatType() if vector.element_bits == 32 else ir.IntType(1)
        super().__init__(manager, vector, ir.VectorType(element, WIDTH))


def _repeat(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, count)(None))


def _widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _VectorType):
        return value
    if not isinstance(kind, types.Boolean):
        value = context.cast(builder, value, kind, types.float32)
    return _repeat(builder, value, WIDTH)


def _define_binary(functions: tuple[Any, ...], operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result if operand in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_widen(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    scalar = types.Number if operand is LANES else types.Boolean
    for function in functions:
        type_callable(function)(lambda context: typer)
        for pair in ((operand, operand), (operand, scalar), (scalar, operand)):
            lower_builtin(function, *pair)(lower)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_define_binary((operator.add, operator.iadd), LANES, LANES, ir.IRBuilder.fadd)
_define_binary((operator.sub, operator.isub), LANES, LANES, ir.IRBuilder.fsub)
_define_binary((operator.mul, operator.imul), LANES, LANES, ir.IRBuilder.fmul)
_define_binary((operator.truediv, operator.itruediv), LANES, LANES, ir.IRBuilder.fdiv)
_define_binary((operator.and_, operator.iand), MASK, MASK, ir.IRBuilder.and_)
_define_binary((operator.or_, operator.ior), MASK, MASK, ir.IRBuilder.or_)
for _function, _symbol in (
    (operator.lt, "<"),
    (operator.le, "<="),
    (operator.gt, ">"),
    (operator.ge, ">="),
    (operator.eq, "=="),
):
    _define_binary((_function,), LANES, MASK, _comparison(_symbol))


def _llvm_function(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(value.type, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32"), [value])

    return emit


def _unary(result: Any, emit: Callable[..., Any]) -> Any:
    def define(typing_context: Any, value: Any) -> Typed:
        return result(value), lambda context, builder, _, values: emit(
            builder, _widen(context, builder, values[0], value)
        )

    return intrinsic(define)


def _power_of_two(builder: Any, exponent: Any) -> Any:
    # Adding 2**23 + 127 leaves the biased exponent in the low bits, with no conversion that a NaN could upset.
    biased = builder.fadd(exponent, _repeat(builder, ir.FloatType()(2.0**23 + 127), WIDTH))
    integers = builder.bitcast(biased, ir.VectorType(_INT32, WIDTH))
    return builder.bitcast(builder.shl(integers, _repeat(builder, _INT32(23), WIDTH)), exponent.type)


splat = _unary(LANES, lambda builder, value: value)
negative = _unary(LANES, ir.IRBuilder.fneg)
absolute = _unary(LANES, _llvm_function("fabs"))
floor = _unary(LANES, _llvm_function("floor"))
sqrt = _unary(LANES, _llvm_function("sqrt"))
power_of_two = _unary(LANES, _power_of_two)  # of whole numbers from -126 to 127
is_nan = _unary(MASK, lambda builder, value: builder.fcmp_unordered("uno", value, value))
first_lane = _unary(types.float32, lambda builder, value: builder.extract_element(value, _INT32(0)))
bits = _unary(types.int64, lambda builder, mask: builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64)))


@intrinsic
def where(typing_context: Any, mask: Any, chosen: Any, other: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*(_widen(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    return LANES(mask, chosen, other), emit


@intrinsic
def load_four_of_each(typing_context: Any, floats: Any, offsets: Any) -> Typed:
    """Read four adjacent floats at each of eight int64 offsets. Return the firsts, the seconds, and so on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def shuffle(left: Any, right: Any, order: Sequence[int]) -> Any:
            return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(order))(list(order)))

        four, int64 = ir.VectorType(ir.FloatType(), 4), ir.IntType(64)
        first, table = (
            builder.inttoptr(values[0], ir.FloatType().as_pointer()),
            builder.inttoptr(values[1], int64.as_pointer()),
        )
        addresses = [builder.gep(first, [builder.load(builder.gep(table, [int64(lane)]))]) for lane in range(WIDTH)]
        rows = [builder.load(builder.bitcast(address, four.as_pointer()), align=1) for address in addresses]
        a, b, c, d = (shuffle(rows[lane], rows[lane + 4], range(WIDTH)) for lane in range(4))
        # A 4 x 4 transposition in each half of the vectors.
        low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
        pairs = [(shuffle(a, b, order), shuffle(c, d, order)) for order in (low, high)]
        halves = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
        return context.make_tuple(
            builder, signature.return_type, [shuffle(*pair, order) for pair in pairs for order in halves]
        )

    return types.UniTuple(LANES, 4)(floats, offsets), emit


def _load_64(builder: Any, address: Any, element: Any) -> Any:
    vector = ir.VectorType(element, 64)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1, typ=vector)


@intrinsic
def bits_at_least(typing_context: Any, floats: Any, weight: Any, lowest: Any) -> Typed:
    """Bit i says whether `floats[i] * weight >= lowest`, for 64 values."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        weighted = builder.fmul(_load_64(builder, values[0], ir.FloatType()), _repeat(builder, values[1], 64))
        return builder.bitcast(builder.fcmp_ordered(">=", weighted, _repeat(builder, values[2], 64)), ir.IntType(64))

    return types.int64(floats, types.float32, types.float32), emit


@intrinsic
def bits_equal(typing_context: Any, integers: Any, value: Any) -> Typed:
    """Bit i says whether `integers[i] == value`, for 64 int32 values."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        equal = builder.icmp_signed("==", _load_64(builder, values[0], _INT32), _repeat(builder, values[1], 64))
        return builder.bitcast(equal, ir.IntType(64))

    return types.int64(integers, types.int32), emit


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


@intrinsic
def nanoseconds(typing_context: Any, clock_gettime: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32, int64 = ir.IntType(32), ir.IntType(64)
        timespec = cgutils.alloca_once(builder, ir.ArrayType(int64, 2))
        kind = ir.FunctionType(int32, [int32, timespec.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [int32(_CLOCK_MONOTONIC), timespec])
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, int64(10**9)), rest)

    return types.int64(types.int64), emit


@intrinsic
def out_of_line(typing_context: Any) -> Typed:
    """Keep the calling function from being inlined. A hot loop inside one huge function runs out of registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return types.none(), emit


def code_generator() -> tuple[object, ...]:
    """The versions, the processor and the settings that machine code is made for."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    return numba.__version__, llvmlite.__version__, processor, int(config.OPT), config.BOUNDSCHECK


def pickle_with_code(value: object) -> bytes:
    """Plain pickle refuses a closure."""
    return serialize.dumps(value)


def machine_code(dispatcher: Any) -> bytes:
    (result,) = dispatcher.overloads.values()
    return serialize.dumps(result._reduce())


def load_code(dispatcher: Any, code: bytes) -> Callable[..., Any]:
    """Give a dispatcher its only signature."""
    with global_compiler_lock:
        dispatcher.targetctx.refresh()
        dispatcher.add_overload(CompileResult._rebuild(dispatcher.targetctx, *pickle.loads(code)))
    dispatcher.disable_compile()
    return dispatcher
