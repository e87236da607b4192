"""Two Tritons behind the shipped HAProxy config, with nothing changed but its ports."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import boxsieve
from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import scheduling
from boxsieve.launcher.probes import fetch
from boxsieve.launcher.server import Server
from boxsieve.launcher.supervisor import Supervisor
from tests.deploy import tools
from tests.serving.live import PATIENCE, Client, metric, wait_for
from tests.serving.models import Gate

CONFIG = (tools.ROOT / "deploy" / "haproxy.cfg").read_text()
MODEL = operator_config("nms", "efficient_nms") | scheduling(timeout_seconds=PATIENCE)
SMALL, LARGE = 50, 100_000  # rows; a large request takes several MB, as a photo does


class Balancer(NamedTuple):
    http_url: str
    grpc_url: str

    def post(self, path, body):
        with contextlib.closing(http.client.HTTPConnection(self.http_url, timeout=PATIENCE)) as connection:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read()

    def over_http(self, tensors):
        inputs = [
            {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
            for name, array in tensors.items()
        ]
        status, body = self.post("/v2/models/nms/infer", {"inputs": inputs})
        assert status == 200, body
        return next(each["data"] for each in json.loads(body)["outputs"] if each["name"] == "detection_indices")

    def over_grpc(self, tensors):
        with Client(self.grpc_url) as client:
            return client.ask("nms", tensors)["detection_indices"].ravel().tolist()


@contextlib.contextmanager
def balancing(servers, folder):
    with contextlib.ExitStack() as cleanup:
        holders = [cleanup.enter_context(socket.socket()) for _ in range(2)]
        for holder in holders:  # bound but not listening: HAProxy can take the port, and nobody else is offered it
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        balancer = Balancer(*(f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders))
        urls = {}
        for port, each in zip((9000, 8000, 8010), (balancer, *servers), strict=True):
            urls |= {port: each.http_url, port + 1: each.grpc_url}
        (folder / "haproxy.cfg").write_text(re.sub(r"127\.0\.0\.1:(\d+)", lambda match: urls[int(match[1])], CONFIG))
        process = cleanup.enter_context(subprocess.Popen([tools.haproxy(), "-f", folder / "haproxy.cfg"]))
        cleanup.callback(process.terminate)
        wait_for(lambda: process.poll() is not None or fetch(balancer.http_url, "/v2/health/ready") is not None)
        assert process.poll() is None
        yield balancer


def check_one_request(send, rows, seed):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 500, (1, rows, 2))
    tensors = {"boxes": np.concatenate([corners, corners + 90], axis=2), "scores": random.random((1, rows, 1))}
    tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
    assert send(tensors) == boxsieve.efficient_nms(**tensors).detection_indices.ravel().tolist()


def requests_held(server):
    names = ("nv_inference_pending_request_count", "boxsieve_requests_in_progress")
    return sum(metric(server.metrics_url, name, "nms") for name in names)


@pytest.fixture(scope="module", autouse=True)
def needs_haproxy():
    tools.haproxy()


def test_no_request_is_lost_when_one_of_two_servers_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(Supervisor, "_restart", lambda *_: None)  # as when its machine is lost
    victim_gate, survivor_gate = Gate(tmp_path / "victim", MODEL), Gate(tmp_path / "survivor", MODEL)
    with (
        Server([tmp_path / "victim"]) as victim,
        Server([tmp_path / "survivor"]) as survivor,
        balancing([victim, survivor], tmp_path) as balancer,
        ThreadPoolExecutor(32) as pool,
        victim_gate.closed(),
    ):
        protocols, checks = (balancer.over_http, balancer.over_grpc), []
        # Both servers hold what they get, so the victim is sure to die with each kind of request in hand.
        with survivor_gate.closed():
            for send, rows in [(send, rows) for send in protocols for rows in (SMALL, LARGE)]:
                before = requests_held(victim)
                for _ in range(2):
                    checks.append(pool.submit(check_one_request, send, rows, len(checks)))
                    wait_for(lambda: requests_held(victim) + requests_held(survivor) == len(checks))
                assert requests_held(victim) > before
        checks += [pool.submit(check_one_request, protocols[seed % 2], SMALL, seed) for seed in range(100, 400)]
        wait_for(lambda: sum(check.done() for check in checks) >= 20)

        os.killpg(victim.pid, signal.SIGKILL)

        checks += [pool.submit(check_one_request, protocols[seed % 2], LARGE, seed) for seed in range(400, 404)]
        checks += [pool.submit(check_one_request, protocols[seed % 2], SMALL, seed) for seed in range(404, 500)]
        for check in checks:
            check.result()
        wait_for(lambda: metric(survivor.metrics_url, "nv_inference_request_success", "nms") >= len(checks))


@pytest.fixture(scope="module")
def balancer(tmp_path_factory):
    """In front of a server that would obey a request to unload its model."""
    folder = tmp_path_factory.mktemp("balancer")
    write_model(folder / "models", MODEL)
    arguments = ["--model-control-mode=explicit", "--load-model=*"]
    with Server([folder / "models"], triton_arguments=arguments) as server, balancing([server] * 2, folder) as running:
        yield running


def test_clients_can_look_at_models_but_not_control_them(balancer):
    assert balancer.post("/v2/repository/models/nms/unload", {})[0] == 403
    assert balancer.post("/v2/systemsharedmemory/unregister", {})[0] == 403
    assert json.loads(fetch(balancer.http_url, "/v2/models/nms/config"))["backend"] == "boxsieve"
    with Client(balancer.grpc_url) as client:
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            client.unload_model("nms")

        assert client.is_model_ready("nms")
        assert [model.name for model in client.get_model_repository_index().models] == ["nms"]
        assert client.get_model_config("nms").config.backend == "boxsieve"


def test_a_request_larger_than_the_buffer_passes(balancer):
    rows = int(re.search(r"tune\.bufsize (\d+)", CONFIG)[1]) // 16  # the boxes alone fill it
    for send in (balancer.over_http, balancer.over_grpc):
        check_one_request(send, rows, seed=0)


def test_a_form_too_large_for_tritons_stack_does_not_crash_it(balancer):
    with contextlib.closing(http.client.HTTPConnection(balancer.http_url, timeout=PATIENCE)) as connection:
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        connection.request("POST", "/v2/models/nms/infer", b"x" * (100 << 20), form)

        assert connection.getresponse().status in (400, 500)  # Triton's own answer; the proxy's would be 502 or 503
    check_one_request(balancer.over_http, SMALL, seed=0)


def test_listens_on_loopback_only():
    assert re.findall(r"^\s*bind ([^:\s]*)", CONFIG, re.MULTILINE) == ["127.0.0.1"] * 2
