"""Waiting for Triton to load its models, and giving up once it never will."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.failed_start import cause_in_log
from boxsieve.launcher.probes import children, is_listening
from boxsieve.launcher.triton_process import TritonProcess, ending

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 15
_ZOMBIE_SECONDS = 3  # Triton collects at once a process whose end it has noticed


def wait_until_ready(triton: TritonProcess, host: str, ports: Mapping[str, int], models: Sequence[Path]) -> None:
    """Triton opens its ports once every model is loaded, and exits if one cannot be."""
    started, reports, watch = time.monotonic(), 1, _ModelProcesses(triton, models)
    for service, port in ports.items():
        while not is_listening(host, port):
            if (status := triton.poll()) is not None:
                triton.clean_up()  # the log is whole after this
                raise BoxsieveError(cause_in_log(triton.log(), status, models))
            watch.check()
            if (seconds := time.monotonic() - started) > reports * _REPORT_SECONDS:
                reports = int(seconds / _REPORT_SECONDS) + 1
                names = ", ".join(_still_loading(triton.log()))
                task = f"load {names}" if names else f"open its {service} port, {port}"
                logging.getLogger(__name__).warning("boxsieve has waited %.0f s for Triton to %s", seconds, task)
            time.sleep(_POLL_SECONDS)
    triton.is_loading = False


class _ModelProcesses:
    """Triton 2.51 waits for ever for a model's process that ends before its `initialize` is called."""

    def __init__(self, triton: TritonProcess, models: Sequence[Path]) -> None:
        self._triton, self._folders = triton, {model.name: str(model) for model in models}
        self._names: dict[int, str] = {}  # a process that has ended no longer shows its arguments
        self._ended_at: dict[int, float] = {}

    def check(self) -> None:
        for pid, child in children(self._triton.pid).items():
            if child.status is None:
                if len(child.words) > 1 and (model := re.search(r"/([^/]+)/\d+/[^/]+$", child.words[1])):
                    self._names[pid] = model[1]
            elif time.monotonic() - self._ended_at.setdefault(pid, time.monotonic()) > _ZOMBIE_SECONDS:
                self._blame(pid, child.status)

    def _blame(self, pid: int, status: int) -> None:
        """The process of a model that Triton has given up on holds nothing up."""
        log = self._triton.log()
        loading = _still_loading(log) if "loading: " in log else list(self._folders)  # the log may be turned off
        if pid in self._names:
            loading = [name for name in loading if name == self._names[pid]]
        if loading:
            folders = " or ".join(self._folders.get(name, name) for name in loading)
            raise BoxsieveError(f"{folders} cannot load: its process {ending(status)}")


def _still_loading(log: str) -> list[str]:
    finished = set(re.findall(r"(?:successfully loaded|failed to load) '(.+?)'", log))
    return [name for name in dict.fromkeys(re.findall(r"\bloading: (.+):\d+", log)) if name not in finished]
