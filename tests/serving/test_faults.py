"""Bad input and failures, through a live Triton."""

import contextlib
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import MAX_BATCH_SIZE, QUEUE_SIZE, scheduling
from tests.serving.live import assert_same, memory_bytes, metric, model_processes, wait_for
from tests.serving.models import Gate, always_batching
from tests.serving.traffic import MODELS, expected_answer, malformed_request, random_request, separate_boxes

ONE_BOX = separate_boxes([0.9])
REFUSED = "StatusCode.INVALID_ARGUMENT"


@contextlib.contextmanager
def memory_cap(server, model, headroom):
    with contextlib.ExitStack() as restore:
        for pid in model_processes(server, model):
            before = resource.prlimit(pid, resource.RLIMIT_DATA)
            restore.callback(resource.prlimit, pid, resource.RLIMIT_DATA, before)
            resource.prlimit(pid, resource.RLIMIT_DATA, (memory_bytes(pid, "VmData") + headroom, before[1]))
        yield


@pytest.mark.parametrize("model", MODELS)
def test_a_malformed_request_is_refused_by_name_and_alone(client, model):
    rng = np.random.default_rng(1)
    pairs = [(malformed_request(model, rng), random_request(model, rng)) for _ in range(15)]
    answers = [(client.send(*bad), client.send(*good)) for (bad, _), good in pairs]
    for ((_, names), good), (refusal, answer) in zip(pairs, answers, strict=True):
        assert refusal.exception().status() == REFUSED
        assert any(name in refusal.exception().message() for name in names)
        assert_same(answer.result(), expected_answer(good))


@pytest.mark.parametrize("model", MODELS)
def test_wild_values_and_sizes_get_the_answer_or_the_refusal_of_the_library(client, model):
    rng, answered = np.random.default_rng(2), 0
    for _ in range(60):
        request = random_request(model, rng)
        name = rng.choice(list(request.tensors))
        array = request.tensors[name]
        if rng.random() < 0.3:
            axis = rng.integers(1, array.ndim)
            request.tensors[name] = array.take(range(rng.integers(min(array.shape[axis], 3))), axis)
        else:
            wild = [-(2**31), -1, 2**31 - 1] if array.dtype.kind == "i" else [np.nan, np.inf, -np.inf, 3e38, -1e9, 0]
            chosen = rng.random(array.shape) < rng.choice([0.02, 0.5, 1])
            array[chosen] = rng.choice(wild, chosen.sum())
        answer = client.send(*request)
        if answer.exception():
            assert answer.exception().status() == REFUSED
            if "unexpected shape" not in answer.exception().message():  # Triton's own check of the config's dims
                with pytest.raises((ValueError, TypeError)):
                    expected_answer(request)
        else:
            answered += 1
            assert_same(answer.result(), expected_answer(request))
    assert answered >= 10


@pytest.mark.parametrize(
    "parameters",
    [
        {"score_threshold": float("nan")},
        {"score_threshold": True},
        {"iou_threshold": 1.5},
        {"iou_threshold": "0,5"},
        {"max_detections": -1},
        {"max_detections": 2.5},
        {"max_detections": "9" * 5000},
    ],
    ids=lambda parameters: str(parameters)[:40],
)
def test_a_bad_request_parameter_is_named(client, parameters):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*parameter '{next(iter(parameters))}'"):
        client.ask("efficient_nms", ONE_BOX, parameters)


@pytest.mark.parametrize(
    ("model", "shapes", "limit"),
    [
        ("efficient_nms", {"boxes": (1, 0, 4), "scores": (1, 0, 2**24)}, "limit_classes"),
        ("onnx_nms", {"boxes": (1, 100, 4), "scores": (1, 30_000, 100)}, "limit_output_values"),
        ("get_valid_counts", {"data": (1, 2_000_001, 2)}, "limit_boxes"),
    ],
)
def test_a_request_over_a_limit_is_refused_in_little_memory(server, client, model, shapes, limit):
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    with memory_cap(server, model, 32 << 20):
        refusal = client.send(model, tensors).exception()
    assert refusal.status() == REFUSED
    assert limit in refusal.message()


def test_running_out_of_memory_fails_one_request_of_the_batch(server, client, load):
    parameters = {"soft_nms_enabled": True, "cls_agnostic_bbox_reg": True}
    model = load(always_batching(operator_config("starved", "box_with_nms_limit", parameters), 2))
    small = {"scores": np.float32([[[0.1, 0.9]]]), "boxes": np.float32([[[0, 0, 9, 9]]])}
    large = {"scores": np.ones((1, 2000, 1000), np.float32), "boxes": np.tile(small["boxes"], (1, 2000, 1))}
    with memory_cap(server, model, 32 << 20):
        failing, innocent = client.send(model, large), client.send(model, small)
        assert failing.exception().status() == "StatusCode.INTERNAL"
        assert "MemoryError" in failing.exception().message()
        assert innocent.result()["num_detections"] == 1
    answers = [client.send(model, large), client.send(model, small)]
    assert [answer.result()["num_detections"] for answer in answers] == [100, 1]
    wait_for(lambda: metric(server.metrics_url, "boxsieve_failures_total", model) == 1)


def test_a_full_queue_sheds_load_and_recovers(client, repository, load):
    gate = Gate(repository, operator_config("crowded", "efficient_nms") | scheduling(timeout_seconds=3600))
    model = load("crowded")
    with gate.closed():
        answers = [client.send(model, ONE_BOX)]
        gate.wait_until_reached()
        answers += [client.send(model, ONE_BOX) for _ in range(2 * QUEUE_SIZE)]
        # Triton holds a few batches ready beside the queue.
        wait_for(lambda: sum(answer.done() for answer in answers) >= QUEUE_SIZE - 3 * MAX_BATCH_SIZE)
    shed = [answer.exception() for answer in answers if answer.exception()]
    assert {error.status() for error in shed} == {"StatusCode.UNAVAILABLE"}
    assert all("Exceeds maximum queue size" in error.message() for error in shed)
    assert sum(answer.result()["num_detections"] for answer in answers if not answer.exception()) > QUEUE_SIZE
    assert client.ask(model, ONE_BOX)["num_detections"] == 1


def test_requests_that_wait_too_long_are_shed(server, client, repository, load):
    gate = Gate(repository, operator_config("stalled", "efficient_nms", max_batch_size=1))
    model = load("stalled")
    with gate.closed():
        first = client.send(model, ONE_BOX)
        gate.wait_until_reached()
        waiting = [client.send(model, ONE_BOX) for _ in range(8)]
        wait_for(lambda: any(answer.done() for answer in waiting))
    wait_for(lambda: metric(server.metrics_url, "nv_inference_request_failure", model, 'reason="REJECTED"'))
    assert any("timeout expired" in str(answer.exception()) for answer in waiting)
    assert first.result()["num_detections"] == client.ask(model, ONE_BOX)["num_detections"] == 1


def test_two_instances_share_the_load_and_the_metrics(server, client, load):
    model = load(operator_config("pair", "efficient_nms", instances=2))
    answers = [client.send(model, ONE_BOX) for _ in range(50)]
    assert all(answer.result()["num_detections"] == 1 for answer in answers)
    wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", model) == 50)


def test_reloading_under_load_loses_no_request(server, client, load):
    model = load(operator_config("reloaded", "efficient_nms", {"max_output_boxes": 1}))
    finished, counts = threading.Event(), []

    def keep_asking():
        while not finished.is_set():
            counts.append(client.ask(model, separate_boxes([0.9, 0.8, 0.7]))["num_detections"].item())

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for limit in (1, 2, 3):
                load(operator_config(model, "efficient_nms", {"max_output_boxes": limit}))
                wait_for(lambda limit=limit: limit in counts or any(caller.done() for caller in callers))
        finally:
            finished.set()
    assert [caller.exception() for caller in callers] == [None] * 4
    wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", model) == counts.count(3))


BUGGY_MODEL = """
from boxsieve.backend.instance import Instance
from boxsieve.steps.operator_model import OperatorModel

class TritonPythonModel:
    def initialize(self, arguments):
        self.instance, prepare = Instance(arguments), OperatorModel.prepare

        def with_a_bug(model, request, space):
            int(request.parameters.get("text", 0))
            len(request.parameters.get("number", ""))
            return prepare(model, request, space)

        OperatorModel.prepare = with_a_bug

    def execute(self, requests):
        return self.instance.execute(requests)

    def finalize(self):
        self.instance.close()
"""


def test_a_bug_of_ours_is_logged_as_internal_and_a_refusal_is_not(server, client, repository, load):
    config = operator_config("buggy", "efficient_nms", instances=1) | {"backend": "python"}
    (write_model(repository, config) / "1" / "model.py").write_text(BUGGY_MODEL)
    model = load("buggy")
    assert client.send(model, ONE_BOX, {"iou_threshold": 50}).exception().status() == REFUSED
    for parameters, kind in (({"text": "a"}, "ValueError"), ({"number": 1}, "TypeError")):
        assert client.send(model, ONE_BOX, parameters).exception().status() == "StatusCode.INTERNAL"
        wait_for(lambda kind=kind: re.search(f"buggy: Traceback.*in with_a_bug.*{kind}", server.log()))
    assert server.log().count("buggy: Traceback") == 2
    wait_for(lambda: metric(server.metrics_url, "boxsieve_failures_total", model) == 2)
    assert metric(server.metrics_url, "boxsieve_refusals_total", model) == 1
