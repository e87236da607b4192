"""Keeping Triton running: 2.51 crashes when gRPC deadlines expire, and no setting avoids that."""

import contextlib
import logging
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.probes import broken_models, children, is_handling_a_crash
from boxsieve.launcher.triton_process import TritonCommand, TritonProcess, ending

MOST_FAILED_STARTS = 5
_PAUSE_SECONDS = 1  # after a failed start, and doubled after each: what Triton lacked may be on its way
_WATCH_SECONDS = 2
_LOOKS_AT_A_CRASH = 5  # time for Triton to print its stack


class Supervisor:
    """A thread that starts Triton, and starts it again whenever a signal ends it or one of its models' processes.

    `ready` is done after the first start, which is not repeated if it fails. `status` is done once Triton has exited
    by itself, or has been given up on. `wait_until_ready` raises a `BoxsieveError` for a start that fails.
    """

    def __init__(self, launch: TritonCommand, wait_until_ready: Callable[[TritonProcess], None], http_url: str) -> None:
        self._launch, self._wait_until_ready, self._http_url = launch, wait_until_ready, http_url
        self.triton: TritonProcess | None = None
        self.ready: Future[None] = Future()
        self.status: Future[int] = Future()
        self.before_start: Callable[[], None] = lambda: None
        self.stopping, self._launching = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="boxsieve-supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, drain: Callable[[TritonProcess], None]) -> None:
        try:
            self.stopping.set()
            # While it loads models, Triton puts off SIGTERM, and has nothing to answer.
            if self.triton and not self.triton.is_loading and self.triton.poll() is None:
                drain(self.triton)
        finally:  # also on a second Ctrl-C
            with self._launching:  # a start that missed `stopping` has set `triton` by now
                if self.triton:
                    self.triton.kill()
            if self._thread.is_alive():
                self._thread.join()

    def _run(self) -> None:
        try:
            triton = self._start()
            self.ready.set_result(None)
            while True:
                status = self._wait_for_the_end(triton)
                triton.clean_up()
                if status >= 0 or self.stopping.is_set() or not (restarted := self._restart(status)):
                    break
                triton = restarted
            self.status.set_result(status)
        except Exception as error:
            (self.status if self.ready.done() else self.ready).set_exception(error)

    def _wait_for_the_end(self, triton: TritonProcess) -> int:
        looks_at_a_crash, lost_before = 0, set[str]()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return triton.wait(_WATCH_SECONDS)
            # Its crash handler allocates, so it can deadlock. gRPC is then silent, while the health checks pass.
            looks_at_a_crash += is_handling_a_crash(triton.pid)
            if looks_at_a_crash == _LOOKS_AT_A_CRASH:
                self.report("Triton has crashed and hangs in its crash handler, so boxsieve kills it")
                break
            lost = set() if self.stopping.is_set() else self._lost_models(triton)
            if lasting := lost & lost_before:  # what Triton itself kills or unloads is soon gone
                self.report(f"{min(lasting)}: is memory short? Triton never replaces it, so boxsieve kills Triton")
                break
            lost_before = lost
        triton.kill()
        return triton.wait()

    def _lost_models(self, triton: TritonProcess) -> set[str]:
        """Before 26.04 a killed process stays a zombie. Later Tritons collect it, and its model is not ready."""
        ended = {pid: child.status for pid, child in children(triton.pid).items() if pid not in triton.spared}
        killed = {pid: status for pid, status in ended.items() if status and status < 0}
        return {f"A model's process ({pid}) {ending(status)}" for pid, status in killed.items()} | {
            f"The process of {name} has ended" for name in broken_models(self._http_url)
        }

    def _start(self) -> TritonProcess:
        self.before_start()
        with self._launching:
            if self.stopping.is_set():
                raise BoxsieveError("it was stopped")
            self.triton = triton = TritonProcess(self._launch)
        try:
            self._wait_until_ready(triton)
        except Exception:
            triton.clean_up()
            raise
        return triton

    def _restart(self, status: int) -> TritonProcess | None:
        """Return the new Triton, or None if it is no longer wanted."""
        self.report(f"Triton {ending(status)}, and boxsieve is starting it again. Requests in flight have failed")
        for start in range(1, MOST_FAILED_STARTS + 1):
            try:
                triton = self._start()
            except (BoxsieveError, OSError) as error:
                if self.stopping.is_set():
                    return None
                cause = error
                self.report(f"Triton did not start (attempt {start} of {MOST_FAILED_STARTS}): {cause}")
                if start < MOST_FAILED_STARTS:
                    self.stopping.wait(_PAUSE_SECONDS * 2 ** (start - 1))
            else:
                self.report("Triton is ready again, on the same ports")
                return triton
        raise BoxsieveError(f"Triton {ending(status)}, and {MOST_FAILED_STARTS} starts in a row failed: {cause}")

    def report(self, event: str) -> None:
        logging.getLogger(__name__).warning(event)
        with self._launch.log_file.open("a") as log:
            print(event, file=log)
