"""`deploy/alerts.yaml` in a real Prometheus, which watches a real server."""

import contextlib
import json
import re
import socket
import subprocess
import threading

import pytest

from boxsieve.launcher.probes import fetch
from boxsieve.launcher.server import Server
from boxsieve.steps.totals import STAGES
from tests.deploy.tools import FETCHED, ROOT, required
from tests.detectors.samples import as_request, encode, photo
from tests.serving.live import Client, wait_for

MODEL = "fused_pose"
BY_STAGE = "sum(boxsieve_stage_seconds_total)by(stage)"


@contextlib.contextmanager
def prometheus(folder, target):
    """Yield a function that asks its API. The rules look back for seconds in place of minutes."""
    (folder / "alerts.yaml").write_text((ROOT / "deploy/alerts.yaml").read_text().replace("[5m]", "[4s]"))
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": "triton", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program = required(FETCHED / "prometheus/bin/prometheus")

    def query(expression):
        assert process.poll() is None
        page = fetch(address, f"/api/v1/query?query={expression}") or ""
        return json.loads(page)["data"]["result"] if page.startswith("{") else []

    with subprocess.Popen([program, f"--web.listen-address={address}", "--log.level=error"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


@contextlib.contextmanager
def load_on(client):
    request, stop = as_request(encode(photo("coffee", 3000, 2000))), threading.Event()

    def keep_asking():
        while not stop.is_set():
            client.ask(MODEL, request)

    threads = [threading.Thread(target=keep_asking) for _ in range(32)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_the_busy_alert_fires_under_load_and_only_then(tmp_path):
    required(FETCHED / "prometheus/bin/prometheus")
    with (
        Server([ROOT / "tests/released/f86c81d/fused"], models=[MODEL]) as server,
        Client(server.grpc_url) as client,
        prometheus(tmp_path, metrics := server.metrics_url.split("/")[2]) as query,
    ):

        def firing():
            return [(each["metric"]["alertname"], each["metric"]["model"]) for each in query("ALERTS")]

        wait_for(lambda: query("rate(boxsieve_stage_seconds_total[4s])"))
        assert firing() == []
        with load_on(client):
            wait_for(firing)
            assert firing() == [("BoxsieveBusy", MODEL)]
        wait_for(lambda: not firing())

        seconds = {each["metric"]["stage"]: float(each["value"][1]) for each in query(BY_STAGE)}
        (statistics,) = client.get_inference_statistics(MODEL).model_stats
        page = fetch(metrics, "/metrics")

    assert seconds.keys() == set(STAGES)
    assert all(seconds.values())
    assert seconds["decoding"] > seconds["network"] + seconds["nms"] + seconds["finishing"]  # the network is tiny
    by_triton = sum(batch.compute_infer.ns for batch in statistics.batch_stats) / 1e9
    assert sum(seconds.values()) == pytest.approx(by_triton, rel=0.2)
    for name in re.findall(r"\b(?:nv|boxsieve)_\w+", (ROOT / "deploy/alerts.yaml").read_text()):
        assert f"# TYPE {name} " in page
