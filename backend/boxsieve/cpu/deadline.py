"""Stopping a call that has run out of time. Shapes bound its steps, but not how long one takes on denormal numbers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.lanes import Typed
from boxsieve.cpu.memory import Record

_CLOCK_MONOTONIC = 1  # Linux's number for it


@intrinsic
def _nanoseconds(typing_context: Any, clock_gettime: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32, int64 = ir.IntType(32), ir.IntType(64)
        timespec = cgutils.alloca_once(builder, ir.ArrayType(int64, 2))
        kind = ir.FunctionType(int32, [int32, timespec.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [int32(_CLOCK_MONOTONIC), timespec])
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, int64(10**9)), rest)

    return types.int64(types.int64), emit


@inlined
def check_deadline(workspace: Record) -> None:
    if workspace.clock and _nanoseconds(workspace.clock) > workspace.deadline:
        raise TimeoutError
