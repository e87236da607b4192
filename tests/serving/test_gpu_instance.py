"""A GPU instance on the emulated device, since Triton has no GPU to give it on most machines."""

import contextlib
import importlib.util
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from boxsieve.configs.config_text import parameter_text
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.stock_models import stock_configs
from boxsieve.core.errors import BoxsieveError
from boxsieve.steps.instance_gpu import InstanceGpu
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests import emulator
from tests.emulator import EmulatedArray, download, upload
from tests.serving.live import assert_same
from tests.serving.models import build_step
from tests.serving.traffic import MODELS, expected_answer, random_request, separate_boxes

GPU = 1


def before_another_step(model):
    config = stock_configs()[model]
    return config | {"parameters": config["parameters"] | {"ignore_request_parameters": True}}


NMS = before_another_step("efficient_nms")


class TritonTensor:
    """An input in GPU memory, with no more than Triton's own class offers."""

    def __init__(self, name, array, device_id=GPU):
        self._name, self._array = name, upload(array, device_id)

    def name(self):
        return self._name

    def is_cpu(self):
        return False

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def on_gpu(tensors, device_id=GPU):
    return {name: TritonTensor(name, array, device_id) for name, array in tensors.items()}


def from_gpu(answer):
    assert all(array.device_id == GPU for array in answer.values())
    return {name: download(array) for name, array in answer.items()}


@pytest.fixture(autouse=True)
def device():
    with emulator.install():
        yield emulator.device(GPU)


@pytest.mark.parametrize("model", MODELS)
def test_a_batch_with_inputs_on_both_sides_gives_the_same_answers(model):
    totals, rng = Totals(), np.random.default_rng(0)
    step = build_step(stock_configs()[model], GPU, totals)
    requests = [random_request(model, rng, images=1) for _ in range(4)]
    tensors = [on_gpu(request.tensors) for request in requests]
    tensors[1] = requests[1].tensors
    spilled = list(tensors[2])[: min(len(tensors[2]) - 1, 1)]  # the first, unless it is the only one
    tensors[2] |= {name: requests[2].tensors[name] for name in spilled}

    answers = step.execute([Request(each, request.parameters) for each, request in zip(tensors, requests, strict=True)])
    for answer, request in zip(answers, requests, strict=True):
        assert all(isinstance(array, np.ndarray) for array in answer.values())
        assert_same(answer, expected_answer(request))
    bulk = tensors[1].keys() - {"im_shape", "im_info", "num_rois", "valid_count"}
    assert (totals.engine_calls, totals.images, totals.host_inputs) == (2, 4, len(bulk) + len(spilled))


def test_the_wanted_outputs_of_a_batch_come_back_in_one_fetch_and_one_wait(device):
    step, wanted = build_step(stock_configs()["efficient_nms"], GPU), ["num_detections", "detection_boxes"]
    requests = [Request(on_gpu(separate_boxes([0.9] * count)), {}, wanted) for count in (1, 2, 3)]
    device.reset_counts()
    with mock.patch.object(InstanceGpu, "fetch_all", autospec=True, side_effect=InstanceGpu.fetch_all) as fetch_all:
        answers = step.execute(requests)
    assert [answer["num_detections"].item() for answer in answers] == [1, 2, 3]
    assert ([len(call.args[1]) for call in fetch_all.call_args_list], device.waits) == ([6], 1)


def test_kernels_run_at_load_and_anchors_are_uploaded_once(device):
    device.reset_counts()
    step = build_step(before_another_step("generate_fpn_proposals"), GPU)
    assert device.launches
    tensors = on_gpu(random_request("generate_fpn_proposals", np.random.default_rng(0)).tensors)
    device.reset_counts()
    (answer,) = step.execute([Request(tensors, {})])
    assert from_gpu(answer)["rpn_rois_num"].all()
    assert device.uploads == 0


def test_a_count_beyond_the_tensor_is_refused_alone():
    request = random_request("box_with_nms_limit", np.random.default_rng(0), images=1)._replace(parameters={})
    beyond = request.tensors | {"num_rois": np.int32([[10**6]])}
    step = build_step(stock_configs()[request.model], GPU)
    refusal, answer = step.execute([Request(on_gpu(beyond), {}), Request(on_gpu(request.tensors), {})])
    assert isinstance(refusal, ValueError)
    assert "num_rois" in str(refusal)
    assert_same(answer, expected_answer(request))


def test_a_full_gpu_fails_only_the_request_that_does_not_fit(device, monkeypatch):
    step = build_step(NMS, GPU)
    large, small = (Request(on_gpu(separate_boxes([0.9] * count)), {}) for count in (100_000, 2))
    monkeypatch.setattr(device, "memory_limit", 200_000)
    failure, answer = step.execute([large, small])
    assert "MemoryError" in str(failure)
    assert from_gpu(answer)["num_detections"] == from_gpu(step.execute([small])[0])["num_detections"] == 2


def test_an_input_from_another_gpu_is_copied_to_the_assigned_one(monkeypatch):
    step = build_step(NMS, GPU)
    cupy = SimpleNamespace(
        cuda=SimpleNamespace(Device=lambda index: contextlib.nullcontext()),
        from_dlpack=lambda tensor: SimpleNamespace(copy=lambda: upload(download(tensor._array), GPU)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    (answer,) = step.execute([Request(on_gpu(separate_boxes([0.9, 0.8]), device_id=0), {})])
    assert from_gpu(answer)["num_detections"] == 2


def test_without_cupy_a_gpu_instance_warns_and_serves_host_inputs(monkeypatch):
    warnings, tensors = [], separate_boxes([0.9])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        step = build_step(NMS, GPU, warn=warnings.append)
    answer, failure = step.execute([Request(tensors, {}), Request(on_gpu(tensors), {})])
    assert "'cuda13' extra" in warnings[0]
    assert answer["num_detections"] == 1
    assert "FORCE_CPU_ONLY_INPUT_TENSORS" in str(failure)


def test_outputs_for_another_step_go_to_triton_through_dlpack(monkeypatch):
    triton = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    spec = importlib.util.find_spec("boxsieve.backend.instance")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    config = operator_config("yolo", "yolo_nms", ignore_request_parameters=True)
    config["parameters"] = {key: {"string_value": parameter_text(value)} for key, value in config["parameters"].items()}
    arguments = {"model_instance_kind": "GPU", "model_instance_device_id": str(GPU), "model_config": json.dumps(config)}
    request = random_request("yolo_nms", np.random.default_rng(0))._replace(parameters={})
    inputs = list(on_gpu(request.tensors).values())
    with contextlib.closing(
        module.Instance(arguments | {"model_name": "yolo", "model_repository": "yolo", "model_version": "1"})
    ) as instance:
        names, parameters = [each["name"] for each in config["output"]], json.dumps(request.parameters)
        instance.execute(
            [
                SimpleNamespace(
                    inputs=lambda: inputs, parameters=lambda: parameters, requested_output_names=lambda: names
                )
            ]
        )

    through_dlpack = dict(call.args for call in triton.Tensor.from_dlpack.call_args_list)
    from_host = dict(call.args for call in triton.Tensor.call_args_list)
    assert all(isinstance(array, EmulatedArray) for array in through_dlpack.values())
    assert list(from_host) == ["detection_extras"]  # empty, so it has no address to share
    assert_same(from_gpu(through_dlpack) | from_host, expected_answer(request))


def test_a_gpu_that_answers_otherwise_than_the_cpu_serves_nothing(monkeypatch):
    device = emulator.device(GPU)
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda x, *_: launch([each for each in x if "narrow" not in each[0]]))

    with emulator.install(), pytest.raises(BoxsieveError, match="the GPU's num_detections differs from the CPU's"):
        build_step(NMS, device_id=GPU)
