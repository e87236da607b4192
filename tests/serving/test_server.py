"""Starting and stopping Triton: `Server` and `boxsieve serve`."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import scheduling
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.installation import set_up_triton
from boxsieve.launcher.probes import children, fetch
from boxsieve.launcher.server import Server
from tests.serving.live import PATIENCE, Client, metric, processes, wait_for
from tests.serving.models import Gate, two_step_ensemble
from tests.serving.traffic import separate_boxes

SERVE = [sys.executable, "-c", "from boxsieve.cli.main import main; raise SystemExit(main())", "serve"]
FREE_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


class Launched(NamedTuple):
    process: subprocess.Popen
    triton: int
    scratch: Path

    def addresses(self):
        line = self.process.stdout.readline()
        return re.fullmatch(r"ready: gRPC (\S+), HTTP (\S+), metrics (\S+)\n", line).groups()

    def shared_memory(self):
        return list(Path("/dev/shm").glob(f"{self.scratch.name}_*"))


@contextlib.contextmanager
def launch(command):
    """Yield once Triton has started the process of a model."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: any(len(processes(pid)) > 1 for pid in children(process.pid)))
            (triton,) = children(process.pid)
            (backends,) = (word for word in processes(triton)[triton] if word.startswith("--backend-directory="))
            yield Launched(process, triton, Path(backends.partition("=")[2]).parent)
        finally:
            process.terminate()


def assert_nothing_is_left(launched):
    wait_for(lambda: not processes(launched.triton))
    assert not launched.shared_memory()
    assert not launched.scratch.exists()


@pytest.fixture
def one_model(tmp_path):
    write_model(tmp_path, operator_config("nms", "efficient_nms"))
    return tmp_path


def test_ctrl_c_stops_a_server_that_listens_on_loopback_only(one_model):
    with launch([*SERVE, one_model, *FREE_PORTS]) as launched:
        ports = {int(re.search(r":(\d+)", address)[1]) for address in launched.addresses()}
        sockets = [
            line.split() for table in ("tcp", "tcp6") for line in Path("/proc/net", table).read_text().splitlines()[1:]
        ]
        listening = [row[1].split(":") for row in sockets if row[3] == "0A" and int(row[1][-4:], 16) in ports]
        assert len(listening) == 3
        assert all(address.endswith("0100007F") for address, _ in listening)  # 127.0.0.1
        assert launched.shared_memory()
        launched.process.send_signal(signal.SIGINT)
        assert launched.process.wait(PATIENCE) == 0
    assert_nothing_is_left(launched)


def test_sigterm_while_models_load_leaves_nothing_behind(one_model):
    program = f"from boxsieve.launcher.server import Server\nwith Server([{str(one_model)!r}]) as server: server.wait()"
    with launch([sys.executable, "-c", program]) as launched:
        launched.process.terminate()
        assert launched.process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert_nothing_is_left(launched)


def test_triton_stops_when_its_launcher_is_killed(one_model, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))  # nobody is left to remove that folder
    with launch([*SERVE, one_model, *FREE_PORTS]) as launched:
        launched.addresses()
        launched.process.kill()
    wait_for(lambda: not processes(launched.triton))
    assert not launched.shared_memory()


@pytest.mark.parametrize("model", ["gated", "chain"])
def test_sigterm_answers_the_requests_in_flight(one_model, model):
    config = operator_config("gated", "efficient_nms", {"max_output_boxes": 2}, max_batch_size=32)
    gate, tensors = Gate(one_model, config | scheduling(PATIENCE, instances=1)), separate_boxes([0.9, 0.8])
    if model == "chain":
        write_model(one_model, two_step_ensemble("chain", "gated", "nms"))
        tensors["second_scores"] = np.ones((1, 2, 1), np.float32)
    with launch([*SERVE, one_model, *FREE_PORTS]) as launched:
        grpc_url, http_url, metrics_url = launched.addresses()
        with Client(grpc_url) as client:
            with gate.closed():
                answers = [client.send(model, tensors)]
                gate.wait_until_reached()
                answers += [client.send(model, tensors) for _ in range(5)]
                wait_for(lambda: metric(metrics_url, "nv_inference_pending_request_count", "gated") == 5)
                launched.process.terminate()
                if model == "gated":
                    wait_for(lambda: fetch(http_url, "/v2/health/ready") is None)
                else:  # give a server that does not wait for its ensembles the time to start refusing steps
                    with pytest.raises(subprocess.TimeoutExpired):
                        launched.process.wait(3)
                launched.process.terminate()
            assert [answer.result()["num_detections"] for answer in answers] == [2] * 6
        assert launched.process.wait(PATIENCE) == 0
    assert_nothing_is_left(launched)


def test_a_model_that_cannot_load_is_named_in_one_line(tmp_path):
    write_model(tmp_path, operator_config("broken", "efficient_nms", {"box_coding": "centre"}))
    one_line = r"\ATriton did not start: failed to load 'broken'.*parameter 'box_coding'.*\Z"
    with pytest.raises(BoxsieveError, match=one_line), Server([tmp_path]):
        pass


def test_it_serves_without_metrics_or_a_home_folder(one_model, monkeypatch):
    monkeypatch.setenv("HOME", "/nonexistent")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with Server([one_model], triton_arguments=["--allow-metrics=false"]) as server, Client(server.grpc_url) as client:
        assert client.ask("nms", separate_boxes([0.9]))["num_detections"] == 1


@pytest.mark.parametrize(("arguments", "size"), [([], 0), (["--pinned-memory-pool-byte-size=4096"], 4096)])
def test_a_full_cuda_pool_has_no_pinned_pool_to_spill_into_unless_asked(tmp_path, arguments, size):
    with Server([tmp_path], triton_arguments=arguments) as server:
        assert re.search(rf"pinned_memory_pool_byte_size +\| {size} ", server.log())


def test_the_host_may_be_a_name(tmp_path):
    with Server([tmp_path], host="localhost") as server:
        assert fetch(server.http_url, "/v2/health/live") is not None
        assert fetch(server.metrics_url.split("/")[2], "/metrics") is not None


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        finished = subprocess.run([*SERVE, *FREE_PORTS, f"--grpc-port={port}"], capture_output=True, text=True)
    assert finished.returncode == 1
    assert re.fullmatch(rf"boxsieve: cannot use 127.0.0.1:{port} as the grpc port: .*already in use\n", finished.stderr)


@pytest.mark.parametrize(("folder", "cause"), [("absent", "is not a folder"), ("nms", "is one model")])
def test_a_folder_that_is_no_repository_is_named(one_model, folder, cause):
    with pytest.raises(BoxsieveError, match=f"{folder} {cause}"), Server([one_model / folder]):
        pass


def test_without_any_triton_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BoxsieveError, match="'server' extra"), Server():
        pass


def test_an_installed_triton_is_preferred_and_keeps_its_backends(one_model, tmp_path_factory, monkeypatch):
    """The installation is laid out as in NVIDIA's image, from the files of whichever Triton is at hand."""
    root = tmp_path_factory.mktemp("tritonserver")
    executable, environment = set_up_triton(root / "backends")
    (root / "backends" / "boxsieve" / "model.py").write_text("raise ImportError('an older boxsieve')")
    (root / "bin").mkdir()
    (root / "bin" / "tritonserver").write_text(f'#!/bin/sh\necho the installed one\nexec "{executable}" "$@"\n')
    (root / "bin" / "tritonserver").chmod(0o755)
    monkeypatch.setenv("LD_LIBRARY_PATH", environment.get("LD_LIBRARY_PATH", ""))
    monkeypatch.setenv("PATH", f"{root / 'bin'}:{os.environ['PATH']}")
    with Server([one_model]) as server, Client(server.grpc_url) as client:
        assert server.log().startswith("the installed one")
        assert client.ask("nms", separate_boxes([0.9]))["num_detections"] == 1


@pytest.mark.parametrize("name", ["model.py", "model/__init__.py", "numba.py"])
def test_no_file_in_the_working_folder_is_imported(name, tmp_path, monkeypatch):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise ImportError('a project of its own')")
    monkeypatch.chdir(tmp_path)

    with Server(models=["efficient_nms"]) as server:
        assert "a project of its own" not in server.log()


def test_models_find_a_driver_that_is_installed_only_as_libcuda_so_1(tmp_path):
    compiler = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input="int answer() { return 42; }", text=True, check=True)
    program = f"""if True:
        import pathlib, subprocess, sys
        from boxsieve.launcher.installation import set_up_triton
        environment = set_up_triton(pathlib.Path({str(tmp_path / "backends")!r})).environment
        model = "import ctypes; print(ctypes.CDLL('libcuda.so').answer())"
        subprocess.run([sys.executable, "-c", model], env=environment)
    """
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"42\n"


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_the_systems_cleaner_of_old_temporary_files_leaves_a_running_servers_alone(tmp_path, monkeypatch):
    temporary, rule = tmp_path / "tmp", tmp_path / "rule.conf"
    (stale := temporary / "stale").mkdir(parents=True)
    rule.write_text(f"e {temporary} - - - 0\n")  # in place of the ten days that /tmp usually has
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with Server(models=["yolo_nms"]):
        subprocess.run(["systemd-tmpfiles", "--clean", rule], check=True)
        assert not stale.exists()
        assert len(list(temporary.glob("*/repository/yolo_nms/config.pbtxt"))) == 1
