"""Running tritonserver as a child process that leaves nothing behind."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Self

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.installation import set_up_triton
from boxsieve.launcher.probes import is_listening, killed_children, wait_until_idle
from boxsieve.launcher.shipped import OPERATOR_MODELS

LOOPBACK = "127.0.0.1"
# Triton's own 64 MB cannot hold one image's finest FPN level, and what does not fit goes through host memory.
DEFAULT_CUDA_POOL_MB = 1024
_IDLE_WAIT_SECONDS = 20
_DRAIN_SECONDS = 30
_POLL_SECONDS = 0.05
_WATCH_SECONDS = 2
# Asks Linux (PR_SET_PDEATHSIG) to stop Triton should this process be killed outright, and then becomes Triton.
_STOP_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class Server:
    """Triton with the boxsieve backend. It is ready inside the `with` block, and gone after it.

    Without `repositories` it serves the operator models. A port of 0 is a free one. `grpc_url` and `http_url`
    are "host:port", as tritonclient takes them, and `metrics_url` is a whole URL. Triton's log goes to this
    process's standard error with `show_log`, and otherwise to `log()`.
    """

    def __init__(
        self,
        repositories: Sequence[str | Path] = (),
        *,
        host: str = LOOPBACK,
        http_port: int = 0,
        grpc_port: int = 0,
        metrics_port: int = 0,
        cuda_pool_mb: int = DEFAULT_CUDA_POOL_MB,
        show_log: bool = False,
        triton_arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._repositories = [Path(each) for each in repositories] or [OPERATOR_MODELS]
        self._host = host
        self._ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        self._cuda_pool_mb = cuda_pool_mb
        self._show_log = show_log
        self._triton_arguments = triton_arguments
        self._environment = environment or {}

    @property
    def http_url(self) -> str:
        return self._address("http")

    @property
    def grpc_url(self) -> str:
        return self._address("grpc")

    @property
    def metrics_url(self) -> str:
        return f"http://{self._address('metrics')}/metrics"

    @property
    def pid(self) -> int:
        """Triton's process, which also leads the process group of its models."""
        return self._process.pid

    def __enter__(self) -> Self:
        for repository in self._repositories:
            _check_repository(repository)
        with contextlib.ExitStack() as cleanup:
            if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, lambda number, _: exit_in_order(128 + number))
                cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            self._reserve_ports(cleanup)
            self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="boxsieve_")))
            self._launch()
            self._was_ready = False
            cleanup.callback(self._stop)
            self._wait_until_ready()
            self._was_ready = True
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self) -> int:
        """Block until Triton exits by itself, and return its status.

        Raises if a model's process is killed, since Triton then fails all its requests but still reports ready.
        """
        killed_before: dict[int, str] = {}
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(_WATCH_SECONDS)
            killed = killed_children(self.pid)
            for pid in killed.keys() & killed_before.keys():  # one that Triton itself killed is soon collected
                raise BoxsieveError(f"a model's process ({pid}) ended with '{killed[pid]}': is memory short?")
            killed_before = killed

    def log(self) -> str:
        return (self._scratch / "log").read_text(errors="replace")

    @property
    def _local_host(self) -> str:
        return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self._host, self._host)

    def _address(self, service: str) -> str:
        host, port = self._local_host, self._ports[service]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _reserve_ports(self, cleanup: contextlib.ExitStack) -> None:
        """Bind without listening. Triton can still take these ports, but the kernel hands them to nobody else."""
        chosen = [port for port in self._ports.values() if port]
        if len(set(chosen)) < len(chosen):
            raise BoxsieveError(f"the HTTP, gRPC and metrics ports must differ, got {chosen}")
        for service, port in self._ports.items():
            holder = cleanup.enter_context(socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                holder.bind((self._host, port))
            except (OSError, OverflowError) as error:
                raise BoxsieveError(f"cannot use {self._host}:{port} as the {service} port: {error}") from error
            # Given a name such as localhost, Triton reports that HTTP has started, but nobody can connect.
            self._host, self._ports[service] = holder.getsockname()[:2]

    def _launch(self) -> None:
        executable, environment = set_up_triton(self._scratch / "backends")
        command = [str(executable), *self._arguments(), *self._triton_arguments]
        if _on_main_thread():  # the signal would come when the launching thread ends
            command = [sys.executable, "-I", "-S", "-c", _STOP_WITH_PARENT, *command]
        with (self._scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=environment | dict(self._environment),
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ if self._show_log else log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches only this process, which stops Triton in order
            )

    def _arguments(self) -> list[str]:
        arguments = [
            f"--backend-directory={self._scratch / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._scratch.name}_",
            f"--exit-timeout-secs={_DRAIN_SECONDS}",
            # A full CUDA pool spills into the pinned one, and the Python backend cannot copy a GPU output there:
            # it logs the failure and passes the buffer on. It does copy to ordinary host memory.
            "--pinned-memory-pool-byte-size=0",
        ]
        for index, repository in enumerate(self._repositories):
            # Triton hands a model's path to a shell unquoted, so it gets one without spaces.
            link = self._scratch / f"repository{index}"
            link.symlink_to(repository.resolve())
            arguments.append(f"--model-repository={link}")
        for service, port in self._ports.items():
            arguments += [f"--{service}-address={self._listening_host(service)}", f"--{service}-port={port}"]
        gpus = max(len(list(Path("/dev").glob("nvidia[0-9]*"))), 1)  # Triton ignores the pool of a GPU it lacks
        return arguments + [f"--cuda-memory-pool-byte-size={gpu}:{self._cuda_pool_mb << 20}" for gpu in range(gpus)]

    def _listening_host(self, service: str) -> str:
        if ":" not in self._host:
            return self._host
        return f"[{self._host}]" if service == "grpc" else f"ipv6:{self._host}"

    def _wait_until_ready(self) -> None:
        """Triton opens its ports once every model is loaded, and exits if one cannot be."""
        turned_off = re.findall(r"--allow-(\w+)[= ](?:false|off|0)", " ".join(self._triton_arguments).lower())
        for service in self._ports.keys() - turned_off:
            while not is_listening(self._local_host, self._ports[service]):
                if self._process.poll() is not None:
                    raise BoxsieveError(f"Triton did not start: {self._cause_of_exit()}")
                time.sleep(_POLL_SECONDS)

    def _cause_of_exit(self) -> str:
        if self._show_log:
            return f"it exited with status {self._process.returncode}; its log is above"
        log = self.log()
        errors = re.findall(r'^E\d{4} .*?\] "?(.*?)"?$', log, re.MULTILINE)
        about_models = [error for error in errors if re.match("failed to load|Poll failed|Invalid", error)]
        causes = about_models or errors or log.splitlines()[-1:] or [f"status {self._process.returncode}"]
        return str(causes[0]).split("\\n")[0]  # the rest is a traceback

    def _stop(self) -> None:
        try:
            if self._was_ready:  # while it loads models, Triton puts off SIGTERM, and has nothing to answer
                # Once Triton is stopping, it refuses the remaining steps of the ensemble requests in flight.
                if any(map(_has_ensemble, self._repositories)):
                    wait_until_idle(self._address("metrics"), _IDLE_WAIT_SECONDS)
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2 * _DRAIN_SECONDS)
        finally:  # also on a second Ctrl-C
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            for region in Path("/dev/shm").glob(f"{self._scratch.name}_*"):
                region.unlink(missing_ok=True)


def exit_in_order(status: int) -> NoReturn:
    """Unwind from a signal handler. Supervisors may send SIGTERM twice, which must not cut the shutdown short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(status)


def _check_repository(repository: Path) -> None:
    if not repository.is_dir():
        raise BoxsieveError(f"{repository} is not a folder: expected a model repository")
    if (repository / "config.pbtxt").exists():
        raise BoxsieveError(f"{repository} is one model: expected the repository that holds it")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_ensemble(repository: Path) -> bool:
    return any(b"ensemble_scheduling" in config.read_bytes() for config in repository.glob("*/config.pbtxt"))
