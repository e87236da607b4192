"""A trained detector behind Triton, as a share of the machine's limit: decoding and the network alone, in process."""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import tritonclient.grpc as grpc
from tqdm import tqdm

from boxsieve.bench import photo_models
from boxsieve.bench.by_hand import Yolox
from boxsieve.bench.perf_analyzer import Load, PerfAnalyzer
from boxsieve.bench.photo_models import SERVED_FORMS
from boxsieve.bench.photo_requests import Measurement, compare_answers
from boxsieve.core.cores import usable_cores
from boxsieve.launcher.server import Server

LIMIT, PREDICT = "the limit", "Ultralytics' predict"


def measure_share_of_limit(
    load: Load, analyzer: PerfAnalyzer, folder: Path, paths: Sequence[Path], graph: Path
) -> list[Measurement]:
    """Contenders take turns, so that a busy machine slows them all alike.

    In process, one client is one worker with all cores, and more are a worker for each core.
    """
    photos, graphs = photo_models.photo_sets(paths)["photos"], {LIMIT: graph}
    server = Server(photo_models.write_yolox_models(folder, graph), models=SERVED_FORMS)
    if importlib.util.find_spec("ultralytics"):
        graphs[PREDICT] = photo_models.write_yolox_for_ultralytics(graph, folder / "ultralytics.onnx")
    else:
        print(f"Not measured: {PREDICT}, which needs pip install ultralytics", file=sys.stderr)
    inputs, models = analyzer.write_photos("yolox", photos), [LIMIT, *SERVED_FORMS, *graphs.keys() - {LIMIT}]
    rates, p99s = defaultdict(list), defaultdict(list)
    with server, grpc.InferenceServerClient(server.grpc_url) as client, contextlib.ExitStack() as cleanup:
        by_hand, spawn = Yolox(graph), multiprocessing.get_context("spawn")
        for photo in photos:
            compare_answers(client, photo, 1.01 / by_hand.prepare(photo)[1])
        workers = [cleanup.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(usable_cores())]
        points = list(itertools.product(load.concurrencies, models))
        for clients, model in tqdm(points * load.rounds, "YOLOX", disable=None):
            if model in graphs:
                rate = _in_process(workers[:1] if clients == 1 else workers, model, graphs[model], photos, load.seconds)
            else:
                run = analyzer.run(server.grpc_url, model, inputs, clients, load.seconds)
                rate = run.requests_per_second
                p99s[clients, model].append(run.p99_ms)
            rates[clients, model].append(rate)
    medians = {point: statistics.median(each) for point, each in rates.items()}
    return [
        {"model": model, "concurrency": clients, "photos_per_s": rate, "share_of_limit": rate / medians[clients, LIMIT]}
        | ({} if model in graphs else {"p99_ms": statistics.median(p99s[clients, model])})
        | {"rounds": rates[clients, model]}
        for (clients, model), rate in medians.items()
    ]


def _in_process(
    workers: Sequence[ProcessPoolExecutor], model: str, graph: Path, photos: Sequence[bytes], seconds: float
) -> float:
    def together(seconds: float) -> float:
        threads = usable_cores() // len(workers)
        jobs = [worker.submit(_photos_per_second, model, graph, threads, photos, seconds) for worker in workers]
        return sum(job.result() for job in jobs)

    together(0.1)  # so that none is still loading while another is timed
    return together(seconds)


def _photos_per_second(model: str, graph: Path, threads: int, photos: Sequence[bytes], seconds: float) -> float:
    run, cycle, count = (
        _decoding_and_network(graph, threads) if model == LIMIT else _predict(graph),
        itertools.cycle(photos),
        0,
    )
    cv2.setNumThreads(threads)
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        run(next(cycle))
        count += 1
    return count / elapsed


@functools.cache
def _decoding_and_network(graph: Path, threads: int) -> Callable[[bytes], object]:
    yolox = Yolox(graph, threads)
    return lambda photo: yolox.run_network(yolox.prepare(photo)[0])


@functools.cache
def _predict(graph: Path) -> Callable[[bytes], object]:
    """With the threads that Ultralytics chooses."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    model = importlib.import_module("ultralytics").YOLO(graph, task="detect")
    settings = {"conf": photo_models.SCORE_THRESHOLD, "iou": photo_models.IOU_THRESHOLD, "device": "cpu"}
    return lambda photo: model.predict(cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR), **settings)
