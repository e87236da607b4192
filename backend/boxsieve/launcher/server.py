"""Running tritonserver as a child process that leaves nothing behind."""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Self

from boxsieve.core import shared_memory
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.access import check_is_safe_to_expose, closing_arguments, is_on, values_of
from boxsieve.launcher.cuda_pool import cuda_pool_mb_for
from boxsieve.launcher.installation import OPERATOR_MODELS, Installation, accepted_options, set_up_triton
from boxsieve.launcher.plan_checks import check_plans
from boxsieve.launcher.probes import wait_until_idle
from boxsieve.launcher.readiness import wait_until_ready
from boxsieve.launcher.repositories import Repositories, check_python_models, check_scratch, mentions
from boxsieve.launcher.snapshot import Snapshot
from boxsieve.launcher.supervisor import Supervisor
from boxsieve.launcher.triton_process import TritonCommand, TritonProcess
from boxsieve.launcher.watcher import POLLING_ARGUMENTS, Watcher, check_can_watch
from boxsieve.repository.folders import locked

LOOPBACK = "127.0.0.1"
# Triton's own 64 MiB, since 25.06, is less than a request with the largest photo. This holds that photo in base64, or
# one image's boxes and scores at their limits.
_HTTP_INPUT_BYTES = 256 << 20
_IDLE_WAIT_SECONDS = 20
_DRAIN_SECONDS = 30


class Server:
    """Triton with the boxsieve backend. It is ready inside the `with` block, and gone after it.

    If Triton crashes or a model's process is killed, it is started again on the same ports, whether or not anyone is
    in `wait`. It serves the revisions that were current at the start, or with `watch` follows the current ones.

    Without `repositories` it serves the operator models. With `models` it loads only those, and the steps of those
    that are ensembles. A port of 0 is a free one. `grpc_url` and `http_url` are "host:port", as tritonclient takes
    them, and `metrics_url` is a whole URL. Triton's log goes to this process's standard error with `show_log`, and
    otherwise to `log()`. Clients need `client_shared_memory` to pass tensors in shared memory. A Triton older than
    25.07 listens beyond loopback only with `trusted_network`. Without `cuda_pool_mb`, the pool is sized for the models
    that are served.
    """

    def __init__(
        self,
        repositories: Sequence[str | Path] = (),
        *,
        models: Sequence[str] | None = None,
        watch: bool = False,
        host: str = LOOPBACK,
        http_port: int = 0,
        grpc_port: int = 0,
        metrics_port: int = 0,
        cuda_pool_mb: int | None = None,
        client_shared_memory: bool = False,
        trusted_network: bool = False,
        show_log: bool = False,
        triton_arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(models, str):
            raise TypeError(f"models: expected a list of names, got the string {models!r}")
        self._folders = [Path(each) for each in repositories] or [OPERATOR_MODELS]
        self._model_names = models
        self._watch = watch
        self._host = host
        self._ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        self._cuda_pool_mb = cuda_pool_mb
        self._client_shared_memory = client_shared_memory
        self._trusted_network = trusted_network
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
        """Triton's process, which also leads the process group of its models. A restart changes it."""
        return self._triton.pid

    def __enter__(self) -> Self:
        self._repositories = Repositories(self._folders, self._model_names)
        if self._watch:
            check_can_watch(self._triton_arguments)
        with contextlib.ExitStack() as cleanup:
            if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, lambda number, _: exit_in_order(128 + number))
                cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            self._reserve_ports(cleanup)
            self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="boxsieve_")))
            check_scratch(self._scratch)
            cleanup.enter_context(locked(self._scratch, fcntl.LOCK_SH))  # or systemd-tmpfiles empties it as it ages
            self._snapshot = cleanup.enter_context(Snapshot(self._repositories, self._scratch, self._watch))
            self._supervisor = Supervisor(self._launch(), self._wait_until_ready, self.http_url)
            if self._watch:
                cleanup.enter_context(Watcher(self._snapshot, self._supervisor, self.http_url))
            cleanup.callback(self._supervisor.stop, self._drain)
            self._supervisor.start()
            try:
                self._supervisor.ready.result()
            except BoxsieveError as error:
                raise BoxsieveError(f"Triton did not start: {error}") from None
            if warning := shared_memory.shortage():
                logging.getLogger(__name__).warning(warning)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self) -> int:
        """Block until Triton exits by itself, and return its status.

        A crash does not count, unless five starts in a row then fail, which raises.
        """
        return self._supervisor.status.result()

    def log(self) -> str:
        return (self._scratch / "log").read_text(errors="replace")

    @property
    def _triton(self) -> TritonProcess:
        assert self._supervisor.triton is not None  # it is set before the `with` block starts
        return self._supervisor.triton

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

    def _launch(self) -> TritonCommand:
        executable, environment = set_up_triton(self._scratch / "backends")
        environment |= self._environment
        installation = Installation(executable, environment)
        if not self._trusted_network:
            check_is_safe_to_expose(installation, self._host, self._triton_arguments)
        newer = self._newer_arguments(accepted_options(installation))
        if self._given("--model-control-mode") != "explicit":  # else not all load
            check_python_models(self._repositories.models, self._scratch / "backends")
        return TritonCommand(
            command=[str(executable), *self._arguments(), *newer, *self._triton_arguments],  # the last one counts
            environment=environment,
            working_folder=self._scratch if _shadows_the_backend() else None,  # else paths in arguments may be relative
            region_prefix=f"{self._scratch.name}_",
            log_file=self._scratch / "log",
            show_log=self._show_log,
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
        arguments += POLLING_ARGUMENTS if self._watch else []
        arguments += closing_arguments(self._triton_arguments, self._client_shared_memory)
        arguments += [f"--model-repository={folder}" for folder in self._shown_folders()]
        for service, port in self._ports.items():
            arguments += [f"--{service}-address={self._listening_host(service)}", f"--{service}-port={port}"]
        pool_mb = cuda_pool_mb_for(self._repositories.models) if self._cuda_pool_mb is None else self._cuda_pool_mb
        gpus = max(len(list(Path("/dev").glob("nvidia[0-9]*"))), 1)  # Triton ignores the pool of a GPU it lacks
        return arguments + [f"--cuda-memory-pool-byte-size={gpu}:{pool_mb << 20}" for gpu in range(gpus)]

    def _shown_folders(self) -> list[Path]:
        """A user who has Triton follow the repositories, or tell them apart, needs it to see them as they are."""
        if self._given("--model-control-mode") not in ("", "none") or is_on(self._given("--model-namespacing")):
            return self._repositories.link_into(self._scratch)
        self._snapshot.take()
        return [self._snapshot.folder]

    def _given(self, option: str, default: str = "") -> str:
        """Return the value that the user's own arguments give one of Triton's options."""
        return [default, *values_of(option, self._triton_arguments)][-1].lower()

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

    def _wait_until_ready(self, triton: TritonProcess) -> None:
        ports = {name: port for name, port in self._ports.items() if is_on(self._given(f"--allow-{name}", "true"))}
        try:
            wait_until_ready(triton, self._local_host, ports, self._repositories.models)
            if "http" in ports:
                check_plans(self.http_url, self._snapshot.shown)
        except BoxsieveError as error:
            raise BoxsieveError(self._snapshot.in_users_terms(str(error))) from None

    def _drain(self, triton: TritonProcess) -> None:
        # Once Triton is stopping, it refuses the remaining steps of the ensemble requests in flight.
        if any(mentions(model, "ensemble_scheduling") for model in self._scratch.glob("repository*/*")):
            wait_until_idle(self._address("metrics"), _IDLE_WAIT_SECONDS)
        triton.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            triton.wait(2 * _DRAIN_SECONDS)


def exit_in_order(status: int) -> NoReturn:
    """Unwind from a signal handler. Supervisors may send SIGTERM twice, which must not cut the shutdown short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(status)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _shadows_the_backend() -> bool:
    """Triton imports the backend as `model`, and looks for that in its working folder first."""
    return os.path.isfile("model.py") or os.path.isfile("model/__init__.py")
