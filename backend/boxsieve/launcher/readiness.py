"""Waiting for Triton to load its models, and saying in one line why it never will."""

import logging
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.private_names import public_name
from boxsieve.launcher.probes import children, is_listening
from boxsieve.launcher.triton_process import TritonProcess, ending
from boxsieve.tensorrt.script import BUILD_SCRIPT

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 15
_ZOMBIE_SECONDS = 3  # Triton collects at once a process whose end it has noticed
# What Triton's own TensorRT backend says of a plan from another version or card, and of a missing one.
_BAD_PLAN = re.compile(r"unable to create TensorRT engine|unable to load plan file|unable to find '[^']*\.plan'")


def wait_until_ready(triton: TritonProcess, host: str, ports: Mapping[str, int], models: Sequence[Path]) -> None:
    """Triton opens its ports once every model is loaded, and exits if one cannot be."""
    started, reports, watch = time.monotonic(), 1, ModelProcesses(triton, models)
    for service, port in ports.items():
        while not is_listening(host, port):
            if (status := triton.poll()) is not None:
                triton.clean_up()  # the log is whole after this
                raise BoxsieveError(_cause_in_log(triton.log(), status, models))
            watch.check()
            if (seconds := time.monotonic() - started) > reports * _REPORT_SECONDS:
                reports = int(seconds / _REPORT_SECONDS) + 1
                names = ", ".join(still_loading(triton.log()))
                task = f"load {names}" if names else f"open its {service} port, {port}"
                logging.getLogger(__name__).warning("boxsieve has waited %.0f s for Triton to %s", seconds, task)
            time.sleep(_POLL_SECONDS)
    triton.is_loading = False


class ModelProcesses:
    """Triton 2.51 waits for ever for a model's process that ends before its `initialize` is called."""

    def __init__(self, triton: TritonProcess, models: Sequence[Path], log_start: int = 0) -> None:
        self._triton, self._folders = triton, {model.name: str(model) for model in models}
        self._log_start, self._ended_before = log_start, {*triton.spared}
        self._names: dict[int, str] = {}  # a process that has ended no longer shows its arguments
        self._ended_at: dict[int, float] = {}

    def check(self) -> None:
        for pid, child in children(self._triton.pid).items():
            if child.status is None:
                if len(child.words) > 1 and (model := re.search(r"/([^/]+)/\d+/[^/]+$", child.words[1])):
                    self._names[pid] = model[1]
            elif pid in self._ended_before:
                continue
            elif time.monotonic() - self._ended_at.setdefault(pid, time.monotonic()) > _ZOMBIE_SECONDS:
                self._blame(pid, child.status)

    def _blame(self, pid: int, status: int) -> None:
        """The process of a model that Triton has given up on holds nothing up."""
        log = self._triton.log(self._log_start)
        loading = still_loading(log) if "loading: " in log else list(self._folders)  # the log may be turned off
        if pid in self._names:
            loading = [name for name in loading if name == self._names[pid]]
        if loading:
            folders = " or ".join(self._folders.get(public_name(name), name) for name in loading)
            raise BoxsieveError(f"{folders} cannot load: its process {ending(status)}")


def still_loading(log: str) -> list[str]:
    finished = set(re.findall(r"(?:successfully loaded|failed to load) '(.+?)'", log))
    return [name for name in dict.fromkeys(re.findall(r"\bloading: (.+):\d+", log)) if name not in finished]


def load_errors(log: str) -> list[str]:
    """Without those that only follow from a step's."""
    causes = r"failed to load (?:model )?'.+?'[ :]|Poll failed|Invalid"
    errors = [error for error in _errors(log) if re.match(causes, error)]
    return [error for error in errors if not re.search("that are not available|which has no loaded version", error)]


def with_rebuild_advice(cause: str, models: Sequence[Path]) -> str:
    named = re.match("failed to load '(.+?)'", cause)
    failed = [model for model in models if named and model.name == public_name(named[1])]
    if _BAD_PLAN.search(cause) and (command := _rebuilding(failed)):
        return f"{cause.rstrip('. ')}. Build the plans for this TensorRT and card: {command}"
    return cause


def _cause_in_log(log: str, status: int, models: Sequence[Path]) -> str:
    if status < 0 and not load_errors(log):
        return f"it {ending(status)}"
    errors = [error for error in _errors(log) if not error.startswith("CudaDriverHelper")]  # at each start on a CPU
    causes = load_errors(log) or errors or log.splitlines()[-1:] or [f"it {ending(status)}"]
    return with_rebuild_advice(causes[0], models)


def _errors(log: str) -> list[str]:
    errors = re.findall(r'^(?:E\d{4}|\S+Z E) .*?\] "?(.*?)"?$', log, re.MULTILINE)
    return [error.split("\\n")[0] for error in errors]  # the rest is a traceback


def _rebuilding(models: Sequence[Path]) -> str:
    exports = dict.fromkeys(model.parent for model in models if (model.parent / BUILD_SCRIPT).is_file())
    commands = []
    for export in exports:
        command, script = shlex.join(["boxsieve", "build", str(export)]), export.absolute() / BUILD_SCRIPT
        if b"--rebuild" in script.read_bytes():  # an older script keeps the plans that it finds
            command += f", or {shlex.join([str(script), '--rebuild'])}"
        commands.append(command)
    return "; ".join(commands)
