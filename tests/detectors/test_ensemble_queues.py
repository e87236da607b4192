"""What waits between the steps of an export stays within the CUDA pool that the launcher gives it."""

import copy
import ctypes
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc.model_config_pb2 import DataType, ModelInstanceGroup
from tritonclient.utils import triton_to_np_dtype

from boxsieve.client import Description
from boxsieve.configs.config_text import write_model
from boxsieve.configs.ensemble_queues import fit_cuda_pool
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import INSTANCES, QUEUE_SIZE, scheduling
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import cuda_pool
from boxsieve.launcher.cuda_pool import DEFAULT_CUDA_POOL_MB, cuda_pool_mb_for
from boxsieve.launcher.repositories import Repositories
from boxsieve.launcher.server import Server
from boxsieve.launcher.snapshot import tuned
from tests.deploy.commands import parse
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, read_configs, run
from tests.serving.live import PATIENCE, Client, wait_for
from tests.serving.models import Gate, two_step_ensemble
from tests.serving.traffic import separate_boxes

MB = 2**20


def step(name, kind="KIND_GPU", batch_size=8, **megabytes):
    outputs = [{"name": key, "data_type": "TYPE_FP16", "dims": [size, MB // 2]} for key, size in megabytes.items()]
    return {"name": name, "max_batch_size": batch_size, "output": outputs, **scheduling(kind=kind)}


def ensemble(name, *wiring):
    """Each step is its model's name, the tensors that it reads and those that it writes."""
    steps = [
        {"model_name": model, "input_map": {x: x for x in inputs}, "output_map": {x: x for x in outputs}}
        for model, inputs, outputs in wiring
    ]
    return {"name": name, "output": [{"name": x} for x in wiring[-1][2]], "ensemble_scheduling": {"step": steps}}


def queues_and_shares(configs):
    return {
        each["name"]: (
            each["dynamic_batching"]["default_queue_policy"]["max_queue_size"],
            each.get("parameters", {}).get("cuda_pool_mb"),
        )
        for each in configs
        if "dynamic_batching" in each
    }


def test_a_tensor_counts_in_every_queue_until_its_last_reader_and_twice_while_it_is_read():
    wiring = [("first", [], ["far", "near"]), ("second", ["near"], ["small"]), ("third", ["far", "small"], ["result"])]
    steps = [step("first", far=7, near=1), step("second", None, small=1), step("third", result=2)]
    configs = [ensemble("whole", *wiring), ensemble("tensor", *wiring[1:]), *steps]
    before, running = copy.deepcopy(configs), INSTANCES * 8

    fitted = fit_cuda_pool(configs)

    assert queues_and_shares(fitted) == {
        "first": (QUEUE_SIZE, running * 8),
        "second": (32, (32 + running) * 8 + running * (1 + 1)),
        "third": (32, (32 + running) * 8 + running * (7 + 1 + 2)),
    }
    assert fitted[:2] == configs[:2]
    assert configs == before


def test_what_a_cpu_instance_writes_is_not_in_the_pool():
    steps = [step("first", "KIND_CPU", canvas=100), step("second", "KIND_CPU", result=1)]
    configs = [ensemble("whole", ("first", [], ["canvas"]), ("second", ["canvas"], ["result"])), *steps]
    assert fit_cuda_pool(configs) == configs


def test_free_sizes_count_at_their_largest_or_else_as_the_inputs():
    configs = [ensemble("whole", ("first", [], ["map"]), ("second", ["map"], ["rows"]))]
    configs += [step("first", map=-1), step("second", rows=-1)]
    fitted, running = fit_cuda_pool(configs, {"first": {"map": (4, MB // 2)}}), INSTANCES * 8
    assert queues_and_shares(fitted)["second"] == (64, (64 + running) * 4 + running * (4 + 4))


@pytest.mark.parametrize("batch_size", [1, 8, 12, 64])
def test_the_shortest_queue_holds_all_requests_of_detect_and_of_the_compose_sweep(batch_size):
    in_flight = Description("model", (), (), batch_size, None).in_flight
    sweep = (ROOT / "docker-compose.yml").read_text().partition("${CONCURRENCY:-")[2].split(":")[1]
    configs = [ensemble("whole", ("first", [], ["maps"]), ("second", ["maps"], ["result"]))]
    configs += [step("first", maps=1000), step("second", batch_size=batch_size, result=1)]
    assert queues_and_shares(fit_cuda_pool(configs))["second"][0] == max(in_flight, int(sweep))


def largest_values(output):
    """The built-in detectors scale a photo to at most 800 x 1344, and a pyramid's first level has a quarter of that."""
    if -1 not in output.dims:
        return math.prod(output.dims)
    stride = 1 if output.name == "images" else 4 << int(output.name.rpartition("_")[2])
    return output.dims[0] * math.ceil(800 / stride) * math.ceil(1344 / stride)


def fullest_pool_bytes(configs, name):
    """Fill every queue and every instance of an ensemble, following one request through its steps."""
    steps, held, total = list(configs[name].ensemble_scheduling.step), {}, 0
    results = {each.name for each in configs[name].output}
    while steps:
        current = steps.pop(0)
        model = configs[current.model_name]
        [group] = model.instance_group
        written = {
            each.name: largest_values(each) * np.dtype(triton_to_np_dtype(DataType.Name(each.data_type)[5:])).itemsize
            for each in model.output
            if group.kind != ModelInstanceGroup.KIND_CPU and (-1 not in each.dims or len(each.dims) == 3)
        }
        total += model.dynamic_batching.default_queue_policy.max_queue_size * sum(held.values())
        copied = sum(held.get(tensor, 0) for tensor in current.input_map.values())
        total += group.count * model.max_batch_size * (sum(held.values()) + copied + sum(written.values()))
        held |= {tensor: written.get(output, 0) for output, tensor in current.output_map.items()}
        held = {x: size for x, size in held.items() if x in results or any(x in s.input_map.values() for s in steps)}
    return total


@pytest.mark.parametrize("name", ["faster_rcnn", "detr", "yolo"])
def test_the_pool_holds_an_export_at_its_fullest(name, yolo_file, tmp_path, monkeypatch):
    repository = export(yolo_file, tmp_path / name, *FOR_TENSORRT) if name == "yolo" else ROOT / "ensembles" / name
    monkeypatch.setattr(cuda_pool, "gpu_sizes_mb", lambda: [80_000])
    monkeypatch.setattr(cuda_pool, "DEFAULT_CUDA_POOL_MB", 0)
    pool_mb = cuda_pool_mb_for(Repositories([repository]).models)
    fullest_mb = max(fullest_pool_bytes(read_configs(repository), each) for each in (name, f"{name}_tensor")) / MB
    assert fullest_mb <= pool_mb < 1.05 * fullest_mb + 5


@pytest.mark.parametrize("form", [[], ["--fuse"]], ids=["ensemble", "fused"])
@pytest.mark.parametrize("target", [[], FOR_TENSORRT], ids=["cpu", "tensorrt"])
def test_every_queue_of_an_export_is_bounded_and_has_the_second_instance_that_ends_its_stall(
    yolo_file, tmp_path, form, target
):
    assert run("export", yolo_file, "--out", tmp_path / "models", *form, *target) == 0
    models = [each for each in read_configs(tmp_path / "models").values() if each.platform != "ensemble"]
    assert {each.dynamic_batching.default_queue_policy.max_queue_size > 0 for each in models} == {True}
    assert {sum(group.count for group in each.instance_group) for each in models} == {2}


def test_triton_lets_no_more_into_a_step_than_its_share_counts(tmp_path):
    """Batches of one, so that what the instances hold is known. Nothing here is on a GPU, but it is counted so."""
    first = operator_config("first", "efficient_nms", {"max_output_boxes": 2}, max_batch_size=1) | scheduling(PATIENCE)
    second = operator_config("second", "efficient_nms", max_batch_size=1) | scheduling(PATIENCE)
    chain = two_step_ensemble("chain", "first", "second") | {"max_batch_size": 1}
    chain, first, second = fit_cuda_pool([chain, first, second], {"first": {"detection_boxes": (25, MB)}})
    room = second["parameters"]["cuda_pool_mb"] // 100 - INSTANCES  # images of 100 MB, less the copies of running ones
    write_model(tmp_path, chain), write_model(tmp_path, first)
    gate, tensors = Gate(tmp_path, second), separate_boxes([0.9]) | {"second_scores": np.ones((1, 2, 1), np.float32)}
    with Server([tmp_path], cuda_pool_mb=64) as server, Client(server.grpc_url) as client:
        with gate.closed():
            answers = [client.send("chain", tensors) for _ in range(100)]
            wait_for(lambda: sum(answer.done() for answer in answers) >= 100 - room)
        refusals = [answer.exception().message() for answer in answers if answer.exception()]
    assert 17 <= 100 - len(refusals) <= room == 17 + INSTANCES
    assert all("Exceeds maximum queue size" in message for message in refusals)


@pytest.fixture
def declaring(tmp_path):
    for name, share in (("a", 3000), ("b", 2000), ("small", 10)):
        write_model(tmp_path, {"name": name, "parameters": {"cuda_pool_mb": share}})
    write_model(tmp_path, {"name": "silent", "parameters": {"class_names": ["cuda_pool_mb"]}})
    return tmp_path


@pytest.mark.parametrize(
    ("names", "cards", "pool_mb"),
    [
        (None, [80_000], 5010),
        (["b", "silent"], [], 2000),
        (["small"], [80_000], DEFAULT_CUDA_POOL_MB),
        (None, [80_000, 12_000], 4000),
        (None, [2000], DEFAULT_CUDA_POOL_MB),
    ],
)
def test_the_pool_is_for_what_is_served_but_leaves_most_of_a_card(
    declaring, monkeypatch, caplog, names, cards, pool_mb
):
    monkeypatch.setattr(cuda_pool, "gpu_sizes_mb", lambda: cards)
    assert cuda_pool_mb_for(Repositories([declaring], names).models) == pool_mb
    assert ("would hold 5010 MB" in caplog.text) is (names is None and pool_mb < 5010)


@pytest.mark.parametrize(("flags", "pool_mb"), [([], 5010), (["auto"], 5010), (["100"], 100), (["0"], 0)])
def test_triton_gets_that_pool_unless_one_is_given(declaring, monkeypatch, flags, pool_mb):
    monkeypatch.setattr(cuda_pool, "gpu_sizes_mb", list)
    given = parse(["boxsieve", "serve", *(f"--cuda-pool-mb={each}" for each in flags)]).cuda_pool_mb
    with Server([declaring], cuda_pool_mb=given, triton_arguments=["--model-control-mode=explicit"]) as server:
        assert f"--cuda-memory-pool-byte-size=0:{pool_mb * MB}\0" in Path(f"/proc/{server.pid}/cmdline").read_text()


@pytest.mark.parametrize(
    ("cards", "expected"),
    [(1, [[], [], [], []]), (2, [[0], [0], [1], [1]]), (4, [[0], [0], [1], [1]])],
)
def test_with_several_gpus_an_ensembles_steps_share_one(tmp_path, monkeypatch, caplog, cards, expected):
    monkeypatch.setattr(cuda_pool, "gpu_sizes_mb", lambda: [80_000] * cards)
    configs = [step("fused", result=1)]
    for name in ("a", "b", "placed"):
        wiring = [(f"{name}1", [], ["maps"]), (f"{name}2", ["maps"], ["result"])]
        configs += [ensemble(name, *wiring), ensemble(f"{name}_tensor", wiring[1])]
        configs += [step(f"{name}1", maps=1), step(f"{name}2", None, result=1)]
    configs[-1]["instance_group"] = [{"count": 1, "gpus": [1]}]

    shown = tuned({config["name"]: write_model(tmp_path, config) for config in fit_cuda_pool(configs)})

    changed = {name: list(model.config.instance_group[0].gpus) for name, model in shown.items() if model.config}
    assert [changed.pop(name, []) for name in ("a1", "a2", "b1", "b2")] == expected
    assert not changed
    assert ("To use all 4" in caplog.text) is (cards == 4)


def test_a_share_that_is_no_number_is_named(tmp_path):
    model = write_model(tmp_path, {"name": "step", "parameters": {"cuda_pool_mb": "1 GB"}})
    with pytest.raises(BoxsieveError, match=r"step/config\.pbtxt: parameter 'cuda_pool_mb': .* got '1 GB'"):
        cuda_pool_mb_for([model])


def test_the_cards_sizes_come_from_the_driver(tmp_path, monkeypatch):
    source = """
        int cuInit(unsigned flags) { return 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGet(int *device, int index) { *device = index; return 0; }
        int cuDeviceTotalMem_v2(unsigned long *bytes, int device) { *bytes = (device ? 80ul : 8ul) << 30; return 0; }
    """
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(tmp_path / name))
    assert cuda_pool.gpu_sizes_mb() == [8 * 1024, 80 * 1024]
