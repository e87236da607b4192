"""The CPU engine's Python side: workspaces, and spreading a batch over threads."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import CDLL, addressof, c_char, c_void_p, cast
from typing import Any

import numpy as np

from boxsieve.core.cores import usable_cores
from boxsieve.core.plan import Plan
from boxsieve.core.table import JOB_RECORD
from boxsieve.core.undisturbed import undisturbed
from boxsieve.cpu.protocol import DECODE, FOUND, PACK, SEARCH, WORKSPACE, WorkspaceFull

_FIRST_WORKSPACE = 1 << 20
_LARGEST_IDLE_WORKSPACE = 64 << 20
# Work is counted in scores read. A row may become a candidate, which costs hundreds of times more.
_WORK_PER_ROW = 400
_WORK_PER_THREAD = 2_500_000  # below this, waking a thread costs more than it saves
# `addressof(first_byte(buffer))` is the cheapest way to the address of a writable, contiguous, non-empty buffer.
first_byte: Callable[[Any], c_char] = c_char.from_buffer
_NO_DEADLINE = (0, 0)


@functools.cache
def _entry() -> Callable[..., int]:
    with undisturbed():
        from boxsieve.cpu.entry import compile_entry

    return compile_entry()


@functools.cache
def _clock_address() -> int:
    return cast(CDLL(None).clock_gettime, c_void_p).value or 0


class Workspace:
    """Scratch memory that is kept between calls, since fresh pages would cost more than a small call does."""

    def __init__(self, size: int = _FIRST_WORKSPACE) -> None:
        self.used, self.deadline = 0, _NO_DEADLINE
        self._allocate(size)

    def _allocate(self, size: int) -> None:
        self.memory = np.empty(size, np.uint8)
        self.size, self.address = size, addressof(first_byte(self.memory))

    def execute(self, steps: int, table: bytearray, first: int, last: int, found: int) -> None:
        address, rows = addressof(first_byte(table)), len(table) // JOB_RECORD.itemsize
        while True:
            try:
                used = _entry()(steps, address, rows, first, last, found, self.address, self.size, *self.deadline)
            except WorkspaceFull:
                needed = int(np.frombuffer(self.memory, WORKSPACE, 1)["peak"][0]) - self.address
                self._allocate(4 * needed)  # generous, since pages that stay untouched cost nothing
            else:
                self.used = max(self.used, used)
                return


class CpuSurvivors:
    def __init__(self, engine: "CpuEngine", plans: Sequence[Plan], images: int) -> None:
        self._engine, self._placeholder = engine, plans[0].layout.placeholder
        self._found = bytearray(FOUND.itemsize * images + 8)  # never empty, so it has an address
        self.address = addressof(first_byte(self._found))
        self.workspaces: list[Workspace] = []

    def total(self) -> int:
        counts = memoryview(self._found).cast("q")[1::3].tolist()
        return sum(counts) + (counts.count(0) if self._placeholder else 0)

    def candidates(self) -> int:
        return sum(memoryview(self._found).cast("q")[2::3])

    def pack(self, table: bytearray) -> None:
        self.workspaces[0].execute(PACK, table, 0, 0, self.address)
        self._engine.release(self.workspaces)


class CpuEngine:
    """`threads` is the most that one call uses, and `scratch_bytes` what the latest call needed."""

    def __init__(self) -> None:
        self.threads = int(os.environ.get("BOXSIEVE_THREADS") or usable_cores())
        self.scratch_bytes, self._deadline = 0, _NO_DEADLINE
        self._idle: list[Workspace] = []
        self._reset_pool()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_pool)  # a child inherits no threads

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Calls that any thread starts meanwhile raise `TimeoutError` once this time is up. Linux only."""
        self._deadline = _clock_address(), int(min(time.monotonic_ns() + seconds * 1e9, 2**62))
        try:
            yield
        finally:
            self._deadline = _NO_DEADLINE

    def run(self, plans: Sequence[Plan], table: bytearray) -> CpuSurvivors:
        return self._search(plans, table, SEARCH | PACK)

    def search(self, plans: Sequence[Plan], table: bytearray) -> CpuSurvivors:
        return self._search(plans, table, SEARCH)

    def decode(self, plans: Sequence[Plan], table: bytearray) -> None:
        workspace = self._workspace()
        workspace.execute(DECODE, table, 0, 0, 0)
        self.release([workspace])

    def release(self, workspaces: list[Workspace]) -> None:
        used = 0
        while workspaces:
            workspace = workspaces.pop()
            used += workspace.used
            if workspace.used > _LARGEST_IDLE_WORKSPACE:
                # Untouched pages take no memory, and spare the next large call from starting again as it grows.
                workspace = Workspace(workspace.used * 5 // 4)
            workspace.used = 0
            self._idle.append(workspace)
        self.scratch_bytes = used

    def _search(self, plans: Sequence[Plan], table: bytearray, steps: int) -> CpuSurvivors:
        images = work = 0
        for plan in plans:
            job = plan.job
            copies = 1 if job.select.rows_end_to_end else job.images
            images, work = images + job.images, work + copies * (plan.pairs + _WORK_PER_ROW * job.levels[0].rows)
        survivors = CpuSurvivors(self, plans, images)
        workspaces, shares = survivors.workspaces, min(self.threads, images, work // _WORK_PER_THREAD)
        if shares <= 1:
            workspaces.append(self._workspace())
            workspaces[0].execute(steps, table, 0, images, survivors.address)
            if steps & PACK:
                self.release(workspaces)
            return survivors
        workspaces += [self._workspace() for _ in range(shares)]

        def search_share(share: int) -> None:
            first, last = images * share // shares, images * (share + 1) // shares
            workspaces[share].execute(SEARCH, table, first, last, survivors.address)

        _entry()  # here, since Ctrl-C does not reach the pool's threads
        others: list[Future[None]] = []
        try:
            for share in range(1, shares):
                others.append(self._start(functools.partial(search_share, share)))
            search_share(0)
            wait(others)
        except BaseException:
            wait(others)  # they read the caller's arrays
            raise
        for other in others:
            other.result()
        if steps & PACK:
            survivors.pack(table)
        return survivors

    def _start(self, work: Callable[[], None]) -> Future[None]:
        """Do the work on the pool, or here if Python is exiting or no thread can start."""
        done: Future[None] = Future()
        unclaimed = [work]  # a pool that fails to start a thread has already queued the work

        def run_once() -> None:
            try:
                claimed = unclaimed.pop()
            except IndexError:
                return
            try:
                claimed()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        try:
            self._pool.submit(run_once)
        except RuntimeError:
            run_once()
        return done

    def _workspace(self) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        workspace.deadline = self._deadline
        return workspace

    def _reset_pool(self) -> None:
        self._pool = ThreadPoolExecutor(usable_cores(), thread_name_prefix="boxsieve")


CPU_ENGINE = CpuEngine()
