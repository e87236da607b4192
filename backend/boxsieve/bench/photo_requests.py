"""Photo requests to a network that costs nothing, so that all else shows: one client's latency, and stalls."""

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

from boxsieve.bench.photo_models import (
    ENSEMBLE,
    FUSED,
    SERVED_FORMS,
    photo_sets,
    prepare_in_process,
    write_free_head_models,
)
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server

Measurement = dict[str, Any]
PhotoSets = Mapping[str, Sequence[bytes]]
BASELINE = "in process"
_STALL_MS = 400
_TURNS_PER_ROUND, _CALLS_PER_TURN = 8, 15


def measure_photo_requests(
    folder: Path, photos: Sequence[Path], rounds: int, requests: int
) -> dict[str, list[Measurement]]:
    """`requests` is how many each export is sent one after another, to find stalls."""
    sets, server = photo_sets(photos), Server(write_free_head_models(folder), models=SERVED_FORMS)
    with server, grpc.InferenceServerClient(server.grpc_url) as client:
        for photo in itertools.chain(*sets.values()):
            compare_answers(client, photo, 0.51 / prepare_in_process(photo)[1])
        return {
            "latency": [row for name in sets for row in _latencies(client, name, sets[name], rounds)],
            "stalls": [_stalls(client, model, sets["photos"], requests) for model in (FUSED, ENSEMBLE)],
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


def _latencies(client: Any, name: str, photos: Sequence[bytes], rounds: int) -> list[Measurement]:
    """Contenders take turns, so that a busy machine slows them all alike."""
    contenders: dict[str, Callable[[bytes], object]] = {BASELINE: prepare_in_process}
    contenders |= {model: functools.partial(ask, client, model) for model in SERVED_FORMS}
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


def compare_answers(client: Any, photo: bytes, box_tolerance: float) -> None:
    """By hand, both axes are scaled back alike, although the scaled size was rounded: hence the boxes' tolerance."""
    *ours, theirs = (ask(client, model, photo) for model in SERVED_FORMS)
    for name, tolerance in {"detection_scores": 0, "detection_classes": 0, "detection_boxes": box_tolerance}.items():
        if not all(np.allclose(each.as_numpy(name), theirs.as_numpy(name), rtol=0, atol=tolerance) for each in ours):
            raise BoxsieveError(f"the exports and the model written by hand give different {name}")
