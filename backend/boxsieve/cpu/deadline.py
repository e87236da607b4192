"""Stopping a call that has run out of time. Shapes bound its steps, but not how long one takes on denormal numbers."""

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.intrinsics import nanoseconds
from boxsieve.cpu.memory import Record


@inlined
def check_deadline(workspace: Record) -> None:
    if workspace.clock and nanoseconds(workspace.clock) > workspace.deadline:
        raise TimeoutError
