"""Triton hands tensors to a model through /dev/shm."""

import re
import subprocess

import numpy as np
import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.core import shared_memory
from boxsieve.launcher.server import Server
from tests.serving.live import PATIENCE, Client, regions, wait_for
from tests.serving.test_server import FREE_PORTS, SERVE

MIB = 2**20
AS_IN_DOCKER = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
    "sh",
]


def request_of(mib):
    rows = mib * MIB // 400
    return {"boxes": np.zeros((1, rows, 4), np.float32), "scores": np.zeros((1, rows, 96), np.float32)}


@pytest.fixture
def one_model(tmp_path):
    write_model(tmp_path, operator_config("nms", "efficient_nms", {"score_threshold": 0.5}, instances=1))
    return tmp_path


def test_dockers_64_mb_get_a_warning_from_serve_and_from_the_model_and_serve_small_requests(one_model, capfd):
    if subprocess.run(["env", *AS_IN_DOCKER, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a /dev/shm of its own")
    with subprocess.Popen([*AS_IN_DOCKER, *SERVE, one_model, *FREE_PORTS], stdout=subprocess.PIPE, text=True) as serve:
        try:
            with Client(re.match(r"ready: gRPC (\S+),", serve.stdout.readline())[1]) as client:
                assert "--shm-size" in str(client.send("nms", request_of(70)).exception())
                assert client.ask("nms", request_of(1))["num_detections"] == 0
        finally:
            serve.terminate()
        assert serve.wait(PATIENCE) == 0
    log, warning = capfd.readouterr().err, r"/dev/shm has only 6\d MiB free.*--shm-size=2g"
    assert re.search(f"^{warning}", log, re.MULTILINE)
    assert re.search(rf'^W\d+ .*"nms: {warning}', log, re.MULTILINE)  # all there is where Triton is started by hand


@pytest.mark.parametrize(("total", "free_mib", "warns"), [(2**40, 511, True), (2**40, 512, False), (0, 0, False)])
def test_the_warning_depends_on_what_is_free(monkeypatch, total, free_mib, warns):
    usage = shared_memory.shutil.disk_usage("/")._replace(total=total, free=free_mib * MIB)
    monkeypatch.setattr(shared_memory.shutil, "disk_usage", lambda _: usage)
    assert (shared_memory.shortage() is not None) is warns


def test_an_instance_keeps_at_most_twice_its_largest_batch_until_it_is_reloaded(one_model):
    arguments = ["--model-control-mode=explicit", "--load-model=nms"]
    with Server([one_model], triton_arguments=arguments) as server, Client(server.grpc_url) as client:
        (region,), largest = regions(server), 0
        for mib in [*range(1, 50, 4), *np.random.default_rng(0).integers(1, 50, 5)]:
            client.ask("nms", request_of(mib))
            largest = max(largest, mib)
            assert largest * MIB <= region.stat().st_size <= (2 * largest + 2) * MIB
        client.unload_model("nms", client_timeout=PATIENCE)
        wait_for(lambda: not region.exists())
