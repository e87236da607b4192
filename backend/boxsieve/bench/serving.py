"""Driving perf_analyzer against a Triton on loopback."""

import itertools
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tqdm import tqdm

from boxsieve.bench.cascade import measure_cascade
from boxsieve.bench.fresh_sizes import measure_fresh_sizes
from boxsieve.bench.limit import measure_share_of_limit
from boxsieve.bench.perf_analyzer import Load, PerfAnalyzer, Reading, median_figures
from boxsieve.bench.photo_requests import measure_photo_requests
from boxsieve.bench.served_models import BOXSIEVE, NOTHING, TORCHVISION, Scenario, scenarios, write_repository
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server

Measurement = dict[str, Any]
_PLAIN, _SHARED = "gRPC", "shared memory"


def measure_serving(
    load: Load,
    only: Sequence[str] = (),
    photos: Sequence[Path] = (),
    requests: int = 12_000,
    yolox: Path | None = None,
    classifier: Path | None = None,
) -> dict[str, list[Measurement]]:
    """Return the rows of each table. The last four are for whole photo requests, and the last two are ONNX files."""
    results: dict[str, list[Measurement]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        analyzer = PerfAnalyzer(Path(scratch))
        if yolox and classifier and (not only or "cascade" in only):
            results["cascade"] = measure_cascade(Path(scratch, "cascade"), photos, load.rounds, yolox, classifier)
        if yolox and set(only) != {"cascade"}:
            results["limit"] = measure_share_of_limit(load, analyzer, Path(scratch, "yolox"), photos, yolox)
        if not only or "photos" in only:
            results |= measure_photo_requests(Path(tempfile.mkdtemp(dir=scratch)), photos, load.rounds, requests)
        if not only or "nms" in only:
            results["fresh_sizes"] = measure_fresh_sizes(3 * load.rounds)
        for scenario in scenarios():
            if only and scenario.name not in only:
                continue
            repository = Path(scratch, scenario.name)
            write_repository(scenario, repository)
            with (
                Server([repository], client_shared_memory=True) as server,
                grpc.InferenceServerClient(server.grpc_url) as client,
            ):
                rows = _measure(scenario, load, analyzer, server.grpc_url, client)
            results["serving"] += [row for row in rows if row["model"] in scenario.models]
            if scenario.schedules:
                results["scheduling"] += [row for row in rows if row["model"] in (BOXSIEVE, *scenario.schedules)]
    return results


def _measure(scenario: Scenario, load: Load, analyzer: PerfAnalyzer, url: str, client: Any) -> list[Measurement]:
    requests = [scenario.request(seed) for seed in range(load.seeds)]
    if TORCHVISION in scenario.models:
        for request in requests:
            _compare_answers(client, request, scenario.name)
    data = analyzer.write_inputs(scenario.name, requests)
    points = list(itertools.product((_PLAIN, _SHARED), load.concurrencies, scenario.models + scenario.schedules))
    samples, batches = defaultdict[Any, list[Reading]](list), defaultdict[Any, Counter[int]](Counter)
    for point in tqdm(points * load.rounds, scenario.name, disable=None):
        transport, concurrency, model = point
        batcher = "nms" if scenario.name == "ensemble" else model
        before = _batch_sizes(client, batcher)
        samples[point].append(analyzer.run(url, model, data, concurrency, load.seconds, transport == _SHARED))
        batches[point] += _batch_sizes(client, batcher) - before

    rows = {}
    for point, runs in samples.items():
        sizes = batches[point]
        row: Measurement = {
            "input": scenario.name,
            **dict(zip(("transport", "concurrency", "model"), point, strict=True)),
        }
        row |= median_figures(runs)
        row |= {"mean_batch": statistics.fmean(sizes.elements()), "largest_batch": max(sizes), "batches": dict(sizes)}
        rows[point] = row
    for (transport, concurrency, _), row in rows.items():
        if nothing := rows.get((transport, concurrency, NOTHING)):
            row["share_of_nothing"] = round(100 * row["requests_per_second"] / nothing["requests_per_second"])
    return list(rows.values())


def _batch_sizes(client: Any, model: str) -> Counter[int]:
    """How many batches of each size Triton has formed so far."""
    batches = client.get_inference_statistics(model).model_stats[0].batch_stats
    return Counter({batch.batch_size: batch.compute_infer.count for batch in batches})


def _compare_answers(client: Any, request: Mapping[str, np.ndarray], name: str) -> None:
    tensors = [
        grpc.InferInput(key, (1, *array.shape), "FP32").set_data_from_numpy(array[None])
        for key, array in request.items()
    ]
    output = "rpn_rois" if name == "rpn" else "detection_boxes"
    ours, theirs = (client.infer(model, tensors).as_numpy(output) for model in (BOXSIEVE, TORCHVISION))
    if not np.allclose(ours, theirs, rtol=0, atol=2e-3):
        raise BoxsieveError(f"the boxsieve and torchvision models give different answers on {name}")
