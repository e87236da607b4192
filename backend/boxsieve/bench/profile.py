"""Where a served detector's time goes: perf_analyzer's figures, and the server's own by stage."""

import collections
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tritonclient.grpc as grpc

from boxsieve.backend.metrics import PUBLISH_SECONDS
from boxsieve.bench.perf_analyzer import PerfAnalyzer, Reading
from boxsieve.configs.scheduling import MAX_BATCH_SIZE
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.probes import fetch
from boxsieve.launcher.server import Server
from boxsieve.steps.totals import STAGES

WAITING, TRANSPORT = "waiting", "transport"
_STAGE_SECONDS = re.compile(r'^boxsieve_stage_seconds_total\{.*\bstage="(\w+)".*\} (\S+)$', re.MULTILINE)
_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_WARM_UP_REQUESTS = 4  # so that each instance has had some
_SATURATED = 0.95  # of the best throughput
_REMEDIES = {
    "decoding": "send smaller photos, or add cores",
    "scaling": "send smaller photos, or add cores",
    "network": "use a smaller network or --size, or a faster device",
    "nms": "raise --score-threshold",
    "finishing": "lower --max-detections",
    TRANSPORT: "export with --fuse if it is an ensemble, or send smaller files",
}


class Profile(NamedTuple):
    runs: dict[int, Reading]  # by concurrency, in the order given
    stages_ms: dict[str, float]  # at the first of them

    def bound(self) -> str:
        """Return one sentence on what limits the throughput."""
        work = {stage: ms for stage, ms in self.stages_ms.items() if stage != WAITING}
        stage, rates = max(work, key=work.__getitem__), {x: run.requests_per_second for x, run in self.runs.items()}
        enough = min(clients for clients, rate in rates.items() if rate >= _SATURATED * max(rates.values()))
        trend = "is highest" if enough == max(rates) else "levels off"
        return (
            f"Throughput {trend} at concurrency {enough}, and the stage '{stage}' bounds it, with "
            f"{work[stage] / sum(work.values()):.0%} of a request's work: {_REMEDIES[stage]}."
        )


def sweep(
    server: Server,
    analyzer: PerfAnalyzer,
    model: str,
    inputs: Path,
    concurrencies: Sequence[int],
    seconds: float,
    request_seconds: float,
    report: Callable[[str], None],
) -> Profile:
    """`request_seconds` is the slowest photo's latency. The server must have no other model, and no other client."""
    runs: dict[int, Reading] = {}
    stages_ms: dict[str, float] = {}
    for index, clients in enumerate(concurrencies):
        # perf_analyzer fails if nothing is answered in one of its three windows, and a batch is answered at once.
        duration = max(seconds, 3 * (min(clients, MAX_BATCH_SIZE) + 1) * request_seconds)
        report(f"Measuring concurrency {clients} ({index + 1} of {len(concurrencies)}), for about {duration:.0f} s")
        before = _server_totals(server, model) if index == 0 else None
        runs[clients] = analyzer.run(server.grpc_url, model, inputs, clients, duration)
        if before is not None:
            stages_ms = _by_stage(before, _server_totals(server, model), runs[clients])
    return Profile(runs, stages_ms)


def warm_up(server: Server, model: str, photos: Mapping[str, bytes]) -> float:
    """Send each photo, so that a refusal names it. Return the seconds that the slowest takes when warm."""
    seconds: dict[str, float] = {}
    with grpc.InferenceServerClient(server.grpc_url, channel_args=_CHANNEL) as client:
        for name in [*photos] + [next(iter(photos))] * _WARM_UP_REQUESTS:
            image = grpc.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[photos[name]]], object))
            started = time.perf_counter()
            try:
                client.infer(model, [image])
            except grpc.InferenceServerException as error:
                raise BoxsieveError(f"{name}: {error.message()}") from error
            seconds[name] = time.perf_counter() - started
    return max(seconds.values())


def _server_totals(server: Server, model: str) -> dict[str, float]:
    """Return the seconds of each stage so far, and the count of `model`'s requests."""
    time.sleep(2 * PUBLISH_SECONDS)
    totals: dict[str, float] = collections.defaultdict(float)
    metrics = _page(server.metrics_url.split("/")[2], "/metrics")
    for stage, seconds in _STAGE_SECONDS.findall(metrics):
        totals[stage] += float(seconds)
    for each in json.loads(_page(server.http_url, "/v2/models/stats"))["model_stats"]:
        name, requests = each["name"], each["inference_stats"]
        if name == model:
            totals["requests"] = requests["success"]["count"]
        config = json.loads(_page(server.http_url, f"/v2/models/{name}/config"))
        if "ensemble_scheduling" in config:
            continue
        # Each request of a batch counts the whole batch's time, of which the others' share is waiting.
        working = sum(batch["compute_infer"]["ns"] for batch in each["batch_stats"]) / 1e9
        totals[WAITING] += (requests["queue"]["ns"] + requests["compute_infer"]["ns"]) / 1e9 - working
        if f'boxsieve_stage_seconds_total{{model="{name}"' not in metrics:  # as on Triton's own TensorRT backend
            totals["network"] += working
    return totals


def _by_stage(before: Mapping[str, float], after: Mapping[str, float], run: Reading) -> dict[str, float]:
    """Share the median latency as the stages share the mean. Transport is all that the server does not account for."""
    requests = after["requests"] - before["requests"]
    means = {stage: max(1000 * (after[stage] - before[stage]) / requests, 0) for stage in (*STAGES, WAITING)}
    means[TRANSPORT] = max(run.mean_ms - sum(means.values()), 0)
    return {stage: run.p50_ms * ms / sum(means.values()) for stage, ms in means.items()}


def _page(address: str, path: str) -> str:
    if (page := fetch(address, path)) is None:
        raise BoxsieveError(f"the server did not answer {path}")
    return page
