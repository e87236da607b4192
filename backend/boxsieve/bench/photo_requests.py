"""Whole photo requests: one client's latency beside the cost of decoding, stalls, and load from perf_analyzer."""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tqdm import tqdm

from boxsieve.bench.letterbox import prepare_in_process
from boxsieve.bench.perf_analyzer import Load, PerfAnalyzer
from boxsieve.bench.photo_models import (
    BY_HAND,
    ENSEMBLE,
    FUSED,
    SERVED_BASELINE,
    UNBATCHED,
    photo_sets,
    write_free_head_models,
    write_yolox_models,
)
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server

Measurement = dict[str, Any]
PhotoSets = Mapping[str, Sequence[bytes]]
BASELINE = "in process"
_MODELS = (FUSED, ENSEMBLE, BY_HAND)
_STALL_MS = 400
_TURNS_PER_ROUND, _CALLS_PER_TURN = 8, 15


def measure_photo_requests(
    load: Load, analyzer: PerfAnalyzer, folder: Path, photos: Sequence[Path], requests: int
) -> dict[str, list[Measurement]]:
    """`requests` is how many each export is sent one after another, to find stalls."""
    sets, timed = photo_sets(photos), (SERVED_BASELINE, *_MODELS)
    server = Server(write_free_head_models(folder), models=(*timed, UNBATCHED))
    with server, grpc.InferenceServerClient(server.grpc_url) as client:
        for photo in itertools.chain(*sets.values()):
            _compare_answers(client, photo, 0.51 / prepare_in_process(photo)[1])
        return {
            "latency": [
                row
                for name in sets
                for row in _latencies(client, timed, name, sets[name], load.rounds, prepare_in_process)
            ],
            "stalls": [_stalls(client, model, sets["photos"], requests) for model in (FUSED, ENSEMBLE)],
            "photo_load": _under_load(analyzer, server.grpc_url, (*_MODELS, UNBATCHED), sets, load),
        }


def measure_yolox_requests(
    load: Load, analyzer: PerfAnalyzer, folder: Path, photos: Sequence[Path], graph: Path
) -> dict[str, list[Measurement]]:
    """A trained detector. Its baseline is all of the hand-written model's work, without a server."""
    from boxsieve.bench.by_hand import Yolox

    name, encoded = "YOLOX", photo_sets(photos)["photos"]
    server = Server(write_yolox_models(folder, graph), models=_MODELS)
    with server, grpc.InferenceServerClient(server.grpc_url) as client:
        by_hand = Yolox(graph)
        for photo in encoded:
            _compare_answers(client, photo, 1.01 / by_hand.prepare(photo)[1])
        return {
            "latency": _latencies(client, _MODELS, name, encoded, load.rounds, by_hand.detect),
            "photo_load": _under_load(analyzer, server.grpc_url, _MODELS, {name: encoded}, load),
        }


def ask(client: Any, model: str, photo: bytes) -> Any:
    image = grpc.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[photo]], object))
    return client.infer(model, [image])


def _milliseconds(run: Callable[[bytes], object], photos: Sequence[bytes], calls: int) -> list[float]:
    times = []
    for photo in itertools.islice(itertools.cycle(photos), calls):
        start = time.perf_counter()
        run(photo)
        times.append(1000 * (time.perf_counter() - start))
    return times


def _latencies(
    client: Any,
    models: Sequence[str],
    name: str,
    photos: Sequence[bytes],
    rounds: int,
    baseline: Callable[[bytes], object],
) -> list[Measurement]:
    """Contenders take turns, so that a busy machine slows them all alike."""
    contenders: dict[str, Callable[[bytes], object]] = {BASELINE: baseline}
    contenders |= {model: functools.partial(ask, client, model) for model in models}
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds * _TURNS_PER_ROUND):
        for model, run in contenders.items():
            times[model] += _milliseconds(run, photos, max(_CALLS_PER_TURN, len(photos)))
    medians = {model: statistics.median(each) for model, each in times.items()}
    return [
        {"input": name, "model": model, "median_ms": median, "over_baseline": median / medians[BASELINE]}
        for model, median in medians.items()
    ]


def _stalls(client: Any, model: str, photos: Sequence[bytes], requests: int) -> Measurement:
    times = _milliseconds(functools.partial(ask, client, model), photos, requests)
    return {
        "model": model,
        "requests": len(times),
        "stalls": sum(x > _STALL_MS for x in times),
        "slowest_ms": max(times),
    }


def _under_load(
    analyzer: PerfAnalyzer, url: str, models: Sequence[str], sets: PhotoSets, load: Load
) -> list[Measurement]:
    data = {name: analyzer.write_photos(name, photos) for name, photos in sets.items()}
    samples = defaultdict(list)
    for point in tqdm(list(itertools.product(sets, load.concurrencies, models)) * load.rounds, "photos", disable=None):
        name, concurrency, model = point
        samples[point].append(analyzer.run(url, model, data[name], concurrency, False, load.seconds))
    return [
        {"input": name, "transport": "gRPC", "concurrency": concurrency, "model": model}
        | {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for (name, concurrency, model), runs in samples.items()
    ]


def _compare_answers(client: Any, photo: bytes, box_tolerance: float) -> None:
    """By hand, both axes are scaled back alike, although the scaled size was rounded: hence the boxes' tolerance."""
    *ours, theirs = (ask(client, model, photo) for model in _MODELS)
    for name, tolerance in {"detection_scores": 0, "detection_classes": 0, "detection_boxes": box_tolerance}.items():
        if not all(np.allclose(each.as_numpy(name), theirs.as_numpy(name), rtol=0, atol=tolerance) for each in ours):
            raise BoxsieveError(f"the exports and the model written by hand give different {name}")
