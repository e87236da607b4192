"""One run of tritonserver, and the removal of all that it leaves behind."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxsieve.core import shared_memory

# Asks Linux (PR_SET_PDEATHSIG) to stop Triton when the thread that started it ends, and then becomes Triton.
_STOP_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"
# Triton's HTTP library copies a form's body to the stack twice, and curl calls any body a form unless told otherwise.
# The usual stack of 8 MiB then ends the server at a photo of 3 MB. This one holds the largest photo, as base64.
_STACK_BYTES = 192 << 20
_LAST_LINES_SECONDS = 5


class TritonCommand(NamedTuple):
    """How Triton is started. It is the same at each start."""

    command: Sequence[str]
    environment: Mapping[str, str]
    working_folder: Path | None
    region_prefix: str  # of its files in /dev/shm
    log_file: Path
    show_log: bool


class TritonProcess(subprocess.Popen[bytes]):
    """It lives no longer than the thread that made it.

    A log that is shown is kept only while `is_loading` or `is_switching`. `spared` are the processes of models on
    trial, whose end is no reason to start it again.
    """

    def __init__(self, launch: TritonCommand) -> None:
        self._launch, self.is_loading, self._is_cleaned_up = launch, True, False
        self.is_switching, self.spared = False, set[int]()
        with launch.log_file.open("ab") as log:
            self._log_start = log.tell()
            super().__init__(
                [sys.executable, "-I", "-S", "-c", _raising_the_stack_limit() + _STOP_WITH_PARENT, *launch.command],
                env=launch.environment,
                cwd=launch.working_folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if launch.show_log else log,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches only this process, which stops Triton in order
            )
        self._relay = threading.Thread(target=self._show_log, name="boxsieve-log", daemon=True)
        self._relay.start()

    def log_end(self) -> int:
        return self._launch.log_file.stat().st_size

    def log(self, start: int = 0) -> str:
        """Return the log of this run alone, or what has been added to it since `start` was its end."""
        with self._launch.log_file.open("rb") as log:
            log.seek(start or self._log_start)
            return log.read().decode(errors="replace")

    def clean_up(self) -> None:
        """End Triton and its models' processes, which outlive a crash, and free their shared memory."""
        if self._is_cleaned_up:  # its id may be another process's by now
            return
        self._is_cleaned_up = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        with contextlib.suppress(ChildProcessError):
            while True:  # as a container's first process, this one inherits them
                os.waitpid(-self.pid, 0)
        for region in shared_memory.FOLDER.glob(f"{self._launch.region_prefix}*"):
            region.unlink(missing_ok=True)
        self._relay.join(_LAST_LINES_SECONDS)

    def _show_log(self) -> None:
        if self.stdout is None:
            return
        with self.stdout, self._launch.log_file.open("ab", buffering=0) as log:
            while text := self.stdout.read(1 << 16):
                with contextlib.suppress(OSError):  # Triton would block if a closed terminal ended this thread
                    if self.is_loading or self.is_switching:
                        log.write(text)
                    while text:
                        text = text[os.write(2, text) :]


def _raising_the_stack_limit() -> str:
    """Return Python code for it. Each thread reserves that much, which is free unless untouched memory is rationed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    rations = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    is_rationed = rations != [resource.RLIM_INFINITY] * 2
    with contextlib.suppress(OSError):
        is_rationed |= Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    wanted = max(soft, _STACK_BYTES if hard == resource.RLIM_INFINITY else min(_STACK_BYTES, hard))
    return "" if is_rationed else f"import resource; resource.setrlimit(resource.RLIMIT_STACK, ({wanted}, {hard})); "


def ending(status: int) -> str:
    """Put a process's return code in words."""
    return f"ended with '{signal.strsignal(-status)}'" if status < 0 else f"exited with status {status}"
