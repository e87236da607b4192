"""Runs the CPU engine with every input, output and workspace flush against a page that cannot be touched.

A stray access kills the process, so `test_cpu_memory.py` runs this as a program.
"""

import contextlib
import ctypes
import faulthandler
import mmap
import sys
from unittest import mock

import numpy as np

from boxsieve.cpu import engine, spaces
from boxsieve.ops import OPERATORS
from tests.ops.cases import FORMS, OPERATOR_NAMES, map_arrays, random_call
from tests.ops.fuzzing import damaged_call
from tests.ops.reference.outputs import as_tuple

_libc = ctypes.CDLL(None)


def guarded(shape, dtype, side):
    """Return an array of poison whose `side`, "start" or "end", touches a guard page."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + span):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    inside = memory[mmap.PAGESIZE + (span - size if side == "end" else 0) :][:size]
    inside[:] = 0x7B
    return inside.view(dtype).reshape(shape)


def _guarded_copy(array, side):
    if array.dtype.kind not in "fi":
        return array
    copy = guarded(array.shape, array.dtype, side)
    copy[...] = array
    return copy


@contextlib.contextmanager
def _guarded_engine(side):
    """Workspaces start tiny and grow to just what was asked for, so they end at every stage of a call in turn."""

    def allocate(workspace, size):
        needed = size // 4 if hasattr(workspace, "memory") else 256
        workspace.memory = guarded((-(-max(needed, 256) // 64) * 64 + needed // 512 * 64,), np.uint8, side)
        workspace.size, workspace.address = workspace.memory.size, workspace.memory.ctypes.data

    def empty(shape, dtype):
        array = guarded(shape, dtype.name.lower(), side)
        return array, array.ctypes.data

    with (
        mock.patch.object(engine.Workspace, "_allocate", allocate),
        mock.patch.object(engine.CPU_ENGINE, "_workspace", engine.Workspace),
        mock.patch.object(engine.CPU_ENGINE, "_idle", []),
        mock.patch.object(spaces.NUMPY, "empty", empty),
    ):
        yield


def _without_value_checks(trace):
    """As for values on a GPU: the engine must be safe with counts and sizes that nobody checked."""

    def unchecked(*args, **kwargs):
        job, layout = trace(*args, **kwargs)
        return job._replace(value_checks=()), layout

    return unchecked


def _calls(name):
    yield from (random_call(name, seed) for seed in range(8))
    yield from (random_call(name, 1, rows) for rows in (0, 1, 7, 8, 63, 64, 65, 1025, 4097))
    yield map_arrays(lambda array: np.float16(array) if array.dtype.kind == "f" else array, random_call(name, 0))
    yield from (damaged_call(name, seed, host_only=False) for seed in range(60))


def main():
    """Print how many calls were answered. Each gives what it gives in ordinary memory."""
    answered = 0
    for name in OPERATOR_NAMES:
        OPERATORS[name].trace = _without_value_checks(OPERATORS[name].trace)
        for index, call in enumerate(_calls(name)):
            function = getattr(list(FORMS.values())[index % 2], name)
            try:
                expected = as_tuple(function(**call))
            except (TypeError, ValueError):
                continue
            for side in ("start", "end"):
                with _guarded_engine(side):
                    result = function(**map_arrays(lambda array, side=side: _guarded_copy(array, side), call))
                for actual, wanted in zip(as_tuple(result), expected, strict=True):
                    assert actual.tobytes() == wanted.tobytes(), (name, index, side)
            answered += 1
    print(answered)


def overrun():
    """Tell the engine of one score more than there is."""
    scores = np.lib.stride_tricks.as_strided(guarded((8,), np.float32, "end"), (9,))
    FORMS["exact"].nms(np.ones((9, 4), np.float32), scores, 0.5)


if __name__ == "__main__":
    faulthandler.enable()
    overrun() if "--overrun" in sys.argv else main()
