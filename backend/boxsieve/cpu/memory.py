"""The workspace that all scratch memory comes from."""

from typing import Any, TypeAlias

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.intrinsics import LANES, Pointer, address_of, pointer
from boxsieve.cpu.protocol import WorkspaceFull

Record: TypeAlias = Any

ALIGNMENT = 64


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
