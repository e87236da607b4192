"""Requests to a GPU: fused against ensemble, and a tensor in shared memory beside the network's own time.

The load comes from threads of this process, since perf_analyzer would have to be fetched.
"""

import contextlib
import functools
import itertools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as grpc

from boxsieve.bench.gpu_rig import GpuRig
from boxsieve.bench.perf_analyzer import Load
from boxsieve.bench.photo_models import ENSEMBLE, FUSED, photo_sets, prepare_in_process
from boxsieve.bench.photo_requests import Measurement, PhotoSets, ask
from boxsieve.bench.timing import TimedCall, interleaved_milliseconds
from boxsieve.bench.torch_network import INPUT, write_network
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server
from boxsieve.steps.instance_gpu import InstanceGpu
from boxsieve.tensorrt.recipes import GRAPH_FILE, PLAN_FILE

NETWORK_ALONE = "the network alone"
_TENSOR_MODEL = f"{FUSED}_tensor"
_TURNS_PER_ROUND = 20
_WARM_UP_SHARE = 0.3  # of a measurement's time, before it: each instance meets new batch sizes
_BOX_TOLERANCE = 0.5  # pixels of a photo. Two builds of one graph may round differently


def measure_gpu_serving(rig: GpuRig, load: Load, photos: Sequence[Path] = ()) -> dict[str, list[Measurement]]:
    sets = photo_sets(photos)
    with tempfile.TemporaryDirectory() as scratch:
        network = write_network(Path(scratch, "network.onnx"))
        exports = {x: rig.export(network, Path(scratch, x), x, fuse=x == FUSED) for x in (FUSED, ENSEMBLE)}
        tables = {"gpu_tensor": _tensor_requests(rig, exports[FUSED], sets["photos"][0], load)}
        tables |= _photo_requests(rig, exports, sets, load)
    return {name: [row | {"runtime": rig.runtime} for row in rows] for name, rows in tables.items()}


@contextlib.contextmanager
def _serving(repository: Path, model: str) -> Iterator[Any]:
    with (
        Server([repository], models=[model], client_shared_memory=True) as server,
        grpc.InferenceServerClient(server.grpc_url) as client,
    ):
        yield client


def _photo_requests(rig: GpuRig, exports: dict[str, Path], sets: PhotoSets, load: Load) -> dict[str, list[Measurement]]:
    """Each form has a Triton of its own, so that the card's memory grows by that form's alone."""
    tables: dict[str, list[Measurement]] = {"latency": [], "photo_load": [], "gpu_memory": []}
    with contextlib.ExitStack() as servers:
        clients = {}
        for model, repository in exports.items():
            before = rig.used_bytes()
            client = clients[model] = servers.enter_context(_serving(repository, model))
            memory: Measurement = {"model": model, "loaded_mb": (rig.used_bytes() - before) / 1e6}
            for name, concurrency in itertools.product(sets, load.concurrencies):
                row = {"input": name, "transport": "gRPC", "concurrency": concurrency, "model": model}
                send = functools.partial(ask, client, model)
                _under_load(send, sets[name], concurrency, load.seconds * _WARM_UP_SHARE)
                tables["photo_load"].append(
                    row | _under_load(send, sets[name], concurrency, load.seconds * load.rounds)
                )
            tables["gpu_memory"].append(memory | {"after_load_mb": (rig.used_bytes() - before) / 1e6})
        for name, photos in sets.items():
            runs = {x: [functools.partial(ask, clients[x], x, photo) for photo in photos] for x in exports}
            for fused, ensemble in zip(runs[FUSED], runs[ENSEMBLE], strict=True):
                _expect_same(fused(), ensemble(), "the fused model and the ensemble")
            times = interleaved_milliseconds(runs, load.rounds * _TURNS_PER_ROUND)
            tables["latency"] += [{"input": name, "model": model, "median_ms": x} for model, x in times.items()]
    return tables


def _under_load(send: Callable[[bytes], object], photos: Sequence[bytes], clients: int, seconds: float) -> Measurement:
    def one_after_another(_: int) -> list[float]:
        times, cycle = [time.perf_counter()], itertools.cycle(photos)
        while len(times) == 1 or times[-1] < started + seconds:
            send(next(cycle))
            times.append(time.perf_counter())
        return [1000 * (stop - start) for start, stop in itertools.pairwise(times)]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        latencies = sorted(itertools.chain(*threads.map(one_after_another, range(clients))))
    return {
        "requests_per_second": len(latencies) / (time.perf_counter() - started),
        "median_ms": statistics.median(latencies),
        "p99_ms": latencies[math.ceil(0.99 * len(latencies)) - 1],
    }


def _tensor_requests(rig: GpuRig, repository: Path, photo: bytes, load: Load) -> list[Measurement]:
    tensor = prepare_in_process(photo)[0]
    runs = {NETWORK_ALONE: [_network_alone(rig, repository, tensor)]}
    with _serving(repository, _TENSOR_MODEL) as client, contextlib.ExitStack() as regions:
        expected = client.infer(
            _TENSOR_MODEL, [grpc.InferInput(INPUT, tensor.shape, "FP32").set_data_from_numpy(tensor)]
        )
        for transport, place in rig.transports.items():
            try:
                placed = regions.enter_context(place(client, INPUT, tensor))
            except (RuntimeError, grpc.InferenceServerException) as error:  # as where processes cannot share a GPU's
                print(f"Not measured with {transport}: {error}", file=sys.stderr)
                continue
            runs[transport] = [functools.partial(client.infer, _TENSOR_MODEL, [placed])]
            _expect_same(runs[transport][0](), expected, f"gRPC and {transport}")
        times = interleaved_milliseconds(runs, load.rounds * _TURNS_PER_ROUND)
    alone = times.pop(NETWORK_ALONE)
    return [
        {"model": NETWORK_ALONE, "median_ms": alone},
        *(
            {"model": _TENSOR_MODEL, "transport": x, "median_ms": ms, "over_network_ms": ms - alone}
            for x, ms in times.items()
        ),
    ]


def _network_alone(rig: GpuRig, repository: Path, tensor: np.ndarray) -> TimedCall:
    """One execution in this process and the wait for it, with the input already on the GPU."""
    gpu = InstanceGpu(0)
    plan = rig.load_plan(next((repository / _TENSOR_MODEL).rglob(GRAPH_FILE)).with_name(PLAN_FILE))
    shapes = plan.set_input_shapes({INPUT: tensor.shape})
    memory = {name: gpu.device.new_array(shapes[name], dtype) for name, dtype in plan.outputs.items()}
    memory[INPUT] = gpu.join([tensor])

    def run() -> None:
        plan.enqueue({name: address for name, (_, address) in memory.items()}, gpu.device.stream())
        gpu.device.synchronize()

    run()
    return run


def _expect_same(answer: Any, expected: Any, who: str) -> None:
    if not expected.as_numpy("num_detections").all():
        raise BoxsieveError(f"{who} cannot be compared: nothing was detected")
    for name, tolerance in {"detection_scores": 0, "detection_classes": 0, "detection_boxes": _BOX_TOLERANCE}.items():
        if not np.allclose(answer.as_numpy(name), expected.as_numpy(name), rtol=0, atol=tolerance):
            raise BoxsieveError(f"{who} give different {name}")
