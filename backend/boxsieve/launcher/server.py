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
from boxsieve.launcher.cuda_pool import cuda_pool_mb_for
from boxsieve.launcher.failed_start import cause_in_log, cause_in_shown_log
from boxsieve.launcher.installation import Installation, accepted_options, set_up_triton
from boxsieve.launcher.probes import broken_models, is_listening, killed_children, wait_until_idle
from boxsieve.launcher.repositories import Repositories
from boxsieve.launcher.shipped import OPERATOR_MODELS

LOOPBACK = "127.0.0.1"
# Triton's own 64 MiB, since 25.06, is less than a request with the largest photo. This holds that photo in base64, or
# one image's boxes and scores at their limits.
_HTTP_INPUT_BYTES = 256 << 20
_IDLE_WAIT_SECONDS = 20
_DRAIN_SECONDS = 30
_POLL_SECONDS = 0.05
_WATCH_SECONDS = 2
# Asks Linux (PR_SET_PDEATHSIG) to stop Triton should this process be killed outright, and then becomes Triton.
_STOP_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class Server:
    """Triton with the boxsieve backend. It is ready inside the `with` block, and gone after it.

    Without `repositories` it serves the operator models. With `models` it loads only those, and the steps of those
    that are ensembles. A port of 0 is a free one. `grpc_url` and `http_url` are "host:port", as tritonclient takes
    them, and `metrics_url` is a whole URL. Triton's log goes to this process's standard error with `show_log`, and
    otherwise to `log()`. Clients need `client_shared_memory` to pass tensors in shared memory to Triton 26.04 or
    later. Earlier ones always let them. Without `cuda_pool_mb`, the pool is sized for the models that are served.
    """

    def __init__(
        self,
        repositories: Sequence[str | Path] = (),
        *,
        models: Sequence[str] | None = None,
        host: str = LOOPBACK,
        http_port: int = 0,
        grpc_port: int = 0,
        metrics_port: int = 0,
        cuda_pool_mb: int | None = None,
        client_shared_memory: bool = False,
        show_log: bool = False,
        triton_arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(models, str):
            raise TypeError(f"models: expected a list of names, got the string {models!r}")
        self._folders = [Path(each) for each in repositories] or [OPERATOR_MODELS]
        self._model_names = models
        self._host = host
        self._ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        self._cuda_pool_mb = cuda_pool_mb
        self._client_shared_memory = client_shared_memory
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
        self._repositories = Repositories(self._folders, self._model_names)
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

        Raises if a model's process is killed, since Triton never replaces it and fails its requests from then on.
        Before 26.04 such a process stays a zombie. Later Tritons collect it, and its model is no longer ready.
        """
        killed_before, broken_before = dict[int, str](), set[str]()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(_WATCH_SECONDS)
            # Each must show twice: what Triton itself kills or unloads is soon gone.
            killed = killed_children(self.pid)
            for pid in killed.keys() & killed_before.keys():
                raise BoxsieveError(f"a model's process ({pid}) ended with '{killed[pid]}': is memory short?")
            broken = broken_models(self.http_url)
            if names := ", ".join(sorted(broken & broken_before)):
                raise BoxsieveError(f"{names} is no longer ready, as when its process has ended: is memory short?")
            killed_before, broken_before = killed, broken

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
        environment |= self._environment
        newer = self._newer_arguments(accepted_options(Installation(executable, environment)))
        command = [str(executable), *self._arguments(), *newer, *self._triton_arguments]  # the last one counts
        if _on_main_thread():  # the signal would come when the launching thread ends
            command = [sys.executable, "-I", "-S", "-c", _STOP_WITH_PARENT, *command]
        with (self._scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=self._scratch if _shadows_the_backend() else None,  # else paths in arguments may be relative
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
            # By default a GPU's plan instances share a thread. The batcher then sees one instance, and can stall.
            "--backend-config=tensorrt,execution-policy=BLOCKING",
        ]
        arguments += [f"--model-repository={folder}" for folder in self._repositories.link_into(self._scratch)]
        for service, port in self._ports.items():
            arguments += [f"--{service}-address={self._listening_host(service)}", f"--{service}-port={port}"]
        pool_mb = cuda_pool_mb_for(self._repositories.models) if self._cuda_pool_mb is None else self._cuda_pool_mb
        gpus = max(len(list(Path("/dev").glob("nvidia[0-9]*"))), 1)  # Triton ignores the pool of a GPU it lacks
        return arguments + [f"--cuda-memory-pool-byte-size={gpu}:{pool_mb << 20}" for gpu in range(gpus)]

    def _newer_arguments(self, accepted: set[str]) -> list[str]:
        """Lift limits that older Tritons have neither the option for nor the need to lift."""
        wanted = {"--http-max-input-size": str(_HTTP_INPUT_BYTES)}
        if self._client_shared_memory:
            wanted["--allow-client-shm"] = "true"
        return [f"{option}={value}" for option, value in wanted.items() if option in accepted]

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
        status, models = self._process.returncode, self._repositories.models
        if not self._show_log:
            return cause_in_log(self.log(), status, models)
        has_own_plan_backend = (self._scratch / "backends" / "tensorrt").is_symlink()
        return cause_in_shown_log(status, models if has_own_plan_backend else [])

    def _stop(self) -> None:
        try:
            if self._was_ready:  # while it loads models, Triton puts off SIGTERM, and has nothing to answer
                # Once Triton is stopping, it refuses the remaining steps of the ensemble requests in flight.
                if self._repositories.may_have_ensemble():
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


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _shadows_the_backend() -> bool:
    """Triton imports the backend as `model`, and looks for that in its working folder first."""
    return os.path.isfile("model.py") or os.path.isfile("model/__init__.py")
