"""How networks on the CPU share a server's cores. These tests look at threads and answers, never at a time."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from boxsieve.core.cores import usable_cores
from boxsieve.launcher.cpu_networks import spread_over_cores
from boxsieve.launcher.server import Server
from boxsieve.steps import onnx_sessions, onnx_step
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.onnx_sessions import Neighbours, Sessions
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.detectors.repositories import ROOT, export, read_configs
from tests.detectors.samples import as_request
from tests.detectors.test_yolox import COCO_SAMPLE, YOLOX
from tests.serving.live import Client, assert_same, model_processes

RELEASED, GB = ROOT / "tests" / "released" / "f86c81d", 1 << 30
CORES = 8


def maps(seed, side=10):
    return np.random.default_rng(seed).standard_normal((1, 256, 8, side), np.float32)


@pytest.fixture
def graph(tmp_path, monkeypatch):
    """A wide layer on a small map, as in UltraFace. ONNX Runtime rounds it differently on one thread and on more."""
    for module in (onnx_sessions, onnx_step):
        monkeypatch.setattr(module, "usable_cores", lambda: CORES)
    weights = numpy_helper.from_array(np.random.default_rng(0).standard_normal((64, 256, 1, 1), np.float32), "weights")
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    layer = helper.make_graph([helper.make_node("Conv", ["x", "weights"], ["y"])], "layer", *ends, [weights])
    (tmp_path / "1").mkdir()
    path = tmp_path / "1" / "model.onnx"
    onnx.save(helper.make_model(layer, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def instance(graph, instances=2, **parameters):
    tensor = TensorConfig("TYPE_FP32", (-1, -1, -1))
    fields = {"folder": graph.parents[1], "max_batch_size": 8, "instances": instances, "server_pid": os.getpid()}
    return Model(
        ModelConfig("layer", {"operator": "onnx", **parameters}, {"x": tensor}, {"y": tensor}, **fields),
        Totals(),
        print,
    )


def session_of(sessions):
    with sessions.running(1) as session:
        return session


def sleeping_helpers(pid):
    tasks = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(os.sched_getscheduler(task) == os.SCHED_BATCH for task in tasks)


def test_helpers_spin_only_while_no_neighbour_runs(graph, monkeypatch):
    sessions = Sessions(graph, 0, os.getpid())
    assert session_of(sessions) is sessions.spinning
    with Neighbours(os.getppid()).busy():  # another server's
        assert session_of(sessions) is sessions.spinning
    monkeypatch.setattr(onnx_sessions, "_CROWDED_SECONDS", 3600)
    with Neighbours(os.getpid()).busy():
        crowded = session_of(sessions)
    options = crowded.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert options.intra_op_num_threads == sessions.spinning.get_session_options().intra_op_num_threads == CORES
    assert session_of(sessions) is crowded  # the neighbour may be between two runs
    monkeypatch.setattr(onnx_sessions, "_CROWDED_SECONDS", 0)
    assert session_of(sessions) is sessions.spinning


def test_explicit_threads_hold_under_any_load(graph):
    sessions = Sessions(graph, 3, os.getpid())
    with Neighbours(os.getpid()).busy():
        assert session_of(sessions) is sessions.spinning
    assert sessions.spinning.get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_graph_that_changed_since_the_load_is_not_run(graph, is_replaced):
    sessions, moved = Sessions(graph, 0, os.getpid()), graph.rename(graph.with_name("earlier.onnx"))
    if is_replaced:
        shutil.copy(moved, graph)
    with sessions.running(2) as session:
        assert session is sessions.spinning


def test_no_bit_depends_on_the_batch_and_a_request_fails_alone(graph):
    model, requests = instance(graph), [Request({"x": maps(seed)}, {}) for seed in range(7)]
    alone = [model.execute([request])[0] for request in requests]
    together = model.execute([*requests[:3], Request({"x": maps(0)[:, :5]}, {}), *requests[3:]])
    assert isinstance(together.pop(3), Exception)
    for answer, expected in zip(together, alone, strict=True):
        assert_same(answer, expected)


@pytest.mark.parametrize(
    ("settings", "side", "expected"),
    [({}, 10, 4), ({"instances": 8}, 10, 1), ({"threads": "8"}, 10, 1), ({}, 1900, 2)],
    ids=["its share of the cores", "many instances", "explicit threads", "large inputs"],
)
def test_how_many_requests_run_at_once(graph, monkeypatch, settings, side, expected):
    threads, meeting = set(), threading.Barrier(expected, timeout=60)

    def answer(*_):
        threads.add(threading.get_ident())
        meeting.wait()
        return {}

    monkeypatch.setattr(onnx_step.OnnxStep, "_answer", answer)
    assert instance(graph, **settings).execute([Request({"x": maps(0, side)}, {})] * 8) == [{}] * 8
    assert len(threads) == expected


def spread(form, cores, memory_bytes, edit=lambda config: None):
    """Return the instances and preferred batches of the models that were changed."""
    configs, stored = read_configs(RELEASED / form), read_configs(RELEASED / form)
    for config in (*configs.values(), *stored.values()):
        edit(config)
    spread_over_cores(configs, cores, memory_bytes)
    changed = [config for name, config in configs.items() if config != stored[name]]
    return [(each.instance_group[0].count, *each.dynamic_batching.preferred_batch_size) for each in changed]


@pytest.mark.parametrize(
    ("form", "cores", "gigabytes", "expected"),
    [
        ("ensemble", 1, 2, [(2, 1)] * 3),
        ("fused", 2, 24, [(2, 1)] * 6),
        ("ensemble", 16, 64, [(4, 4)] * 3),
        ("fused", 16, 72, [(3, 6)] * 6),
        ("ensemble", 192, 768, [(8,)] * 3),
        ("fused", 64, 8, []),
        ("tensorrt", 16, 64, []),
    ],
)
def test_stored_repositories_are_fitted_to_the_machine(form, cores, gigabytes, expected):
    assert spread(form, cores, gigabytes * GB) == expected


def test_what_a_user_has_set_stays():
    def set_threads(config):
        config.parameters["network.threads"].string_value = "4"

    def set_schedule(config):
        config.instance_group[0].count, config.dynamic_batching.max_queue_delay_microseconds = 3, 100

    assert spread("fused", 16, 256 * GB, set_threads) == spread("fused", 16, 256 * GB, set_schedule) == []


@pytest.mark.skipif(not YOLOX.is_file() or usable_cores() < 2, reason="needs ../shared, and two cores")
def test_two_models_of_a_server_make_room_for_each_other_and_keep_their_answers(tmp_path):
    export(YOLOX, tmp_path, "--layout", "yolox", "--name", "ensemble")
    export(YOLOX, tmp_path, "--layout", "yolox", "--name", "fused", "--fuse")
    requests = [as_request(path.read_bytes()) for path in sorted(COCO_SAMPLE.glob("*.jpg"))]
    with Server([tmp_path], models=["ensemble", "fused"]) as server, Client(server.grpc_url) as client:
        instances = [model_processes(server, model) for model in ("ensemble_network", "fused")]
        alone = [client.ask("ensemble", request) for request in requests]
        assert not any(sleeping_helpers(pid) for pids in instances for pid in pids)
        for request, expected in zip(requests * 2, alone * 2, strict=True):  # each model has one client
            for sent in [client.send(model, request) for model in ("ensemble", "fused")]:
                assert_same(sent.result(), expected)
        assert all(max(map(sleeping_helpers, pids)) == usable_cores() - 1 for pids in instances)
        for sent, expected in zip([client.send("fused", request) for request in requests], alone, strict=True):
            assert_same(sent.result(), expected)


@pytest.mark.parametrize(("cores", "stored", "expected"), [(2, 64, 64), (32, 64, 128), (32, 10, 10), (32, 0, 0)])
def test_a_networks_default_queue_has_room_for_four_clients_on_each_core(cores, stored, expected):
    configs = read_configs(RELEASED / "fused")
    policy = configs["fused_pose"].dynamic_batching.default_queue_policy
    policy.max_queue_size = stored
    spread_over_cores(configs, cores, 128 * GB)
    assert policy.max_queue_size == expected
