"""Sharing a server's cores between its networks: all of them for a lone request, and one each for many.

ONNX Runtime's helper threads spin between a graph's nodes. That speeds up a lone run, but halves the throughput of
runs that meet. Those use a second session, whose helpers sleep, and take only cores that are idle. It has as many
threads as the first: their number decides how sums are split, so fewer would change the last bits of an answer.
"""

import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import import_extra

_CROWDED_SECONDS = 0.25  # after two runs have met. A busy neighbour is often between two of its runs


class Sessions:
    """One graph's. With `threads`, or outside a server, there is only the one that spins."""

    def __init__(self, graph: Path, threads: int, server_pid: int | None, any_size: bool = False) -> None:
        self._graph, self._threads, self._any_size = graph, threads or usable_cores(), any_size
        self._neighbours = None if server_pid is None else Neighbours(server_pid)
        self._loaded_file = _identity(graph)
        self.spinning = self._load(spins=True)
        self._sleeping = self.spinning if threads or self._threads == 1 or server_pid is None else None

    @contextlib.contextmanager
    def running(self, runs_at_once: int) -> Iterator[Any]:
        """Give the session for one batch, which the server's other networks make room for."""
        with self._neighbours.busy() if self._neighbours else contextlib.nullcontext(False) as is_crowded:
            if not is_crowded and runs_at_once == 1:
                yield self.spinning
                return
            if self._sleeping is None:  # only now, since it holds the weights once more
                with ThreadPoolExecutor(1) as thread:
                    self._sleeping = thread.submit(self._load_sleeping).result()
            yield self._sleeping

    def _load_sleeping(self) -> Any:
        with contextlib.suppress(OSError):  # helpers inherit this policy, under which waking never preempts a run
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        with contextlib.suppress(Exception):  # the file may have gone, or become another export's
            session = self._load(spins=False)
            if _identity(self._graph) == self._loaded_file:
                return session
        return self.spinning

    def _load(self, spins: bool) -> Any:
        onnxruntime = import_extra("onnxruntime", "server")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.enable_mem_pattern = not self._any_size  # it would keep a plan, and a block, for each size
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the next step needs the cores
        if self._neighbours is not None:
            _register_arena(onnxruntime)
            options.add_session_config_entry("session.use_env_allocators", "1")
        return onnxruntime.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])


class Neighbours:
    """Tells whether other instances of a server run networks, of any model.

    Each holds a shared lock on the server's `task` folder in /proc while it does. That needs no file of ours, ends with
    a process that dies, and nobody ever waits for it. The folder above is the lock for huge photos.
    """

    def __init__(self, server_pid: int) -> None:
        import fcntl

        self._fcntl, self._last_met = fcntl, -math.inf
        self._folder = os.open(f"/proc/{server_pid}/task", os.O_RDONLY)
        weakref.finalize(self, os.close, self._folder)

    @contextlib.contextmanager
    def busy(self) -> Iterator[bool]:
        """Give whether another instance is busy too, or was a moment ago."""
        self._look()
        with contextlib.suppress(OSError):  # a neighbour is looking just now
            self._fcntl.flock(self._folder, self._fcntl.LOCK_SH | self._fcntl.LOCK_NB)
        try:
            yield time.monotonic() < self._last_met + _CROWDED_SECONDS
        finally:
            self._look()
            with contextlib.suppress(OSError):
                self._fcntl.flock(self._folder, self._fcntl.LOCK_UN)

    def _look(self) -> None:
        try:
            self._fcntl.flock(self._folder, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB)
        except OSError:
            self._last_met = time.monotonic()


@functools.cache
def _register_arena(onnxruntime: Any) -> None:
    """One for all of this process's sessions, which take turns. It is never freed."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _identity(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
