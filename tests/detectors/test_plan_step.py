"""The step that runs a TensorRT plan, on the emulated device."""

import shutil

import numpy as np
import pytest
import torch

from boxsieve.core.errors import BoxsieveError
from boxsieve.cuda.schedule import PLACED_PHOTO
from boxsieve.launcher.server import Server
from boxsieve.steps.step import Request
from tests import emulator
from tests.detectors.emulated_server import GPU, EmulatedServer, on_host
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.detectors.tiny_detectors import AnySize, save_any_size
from tests.emulator.plan import OnnxPlan
from tests.released.record import request_for
from tests.released.test_released import STORED
from tests.serving.test_gpu_instance import TritonTensor

NETWORK = AnySize(lambda boxes, scores, _: (boxes, scores))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    flags = [*AS_YOLO, "--size", "32x48", "--size-range", 16, 64, "--box-format", "xyxy", "--max-batch-size", 4]
    return export(save_any_size(NETWORK, folder / "any.onnx", ["b", "s"]), folder / "models", *flags, *FOR_TENSORRT)


@pytest.fixture
def server(repository, gpu):
    server = EmulatedServer(repository)
    server.model("any_network")
    server.plans[0].executions.clear()
    gpu.reset_counts()
    return server


def pixels(images, height=32, width=48):
    return np.random.default_rng([images, height]).random((images, 3, height, width), np.float32)


def execute(server, *arrays):
    return server.model("any_network").execute([Request({"images": array}, {}) for array in arrays])


def batch_sizes(server):
    return [shapes["images"][0] for shapes in server.plans[0].executions]


def assert_right(answer, images):
    assert all(array.device_id == GPU for array in answer.values())
    for actual, expected in zip(on_host(answer).values(), NETWORK(torch.from_numpy(images)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_requests_from_both_sides_become_one_execution_and_one_wait(server, gpu):
    images = pixels(4)
    channels_last = emulator.upload(images[3:].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), GPU)

    answers = execute(server, images[:1], TritonTensor("images", images[1:3]), channels_last)

    assert (batch_sizes(server), gpu.waits) == ([4], 1)
    for answer, part in zip(answers, np.split(images, [1, 3]), strict=True):
        assert_right(answer, part)


@pytest.mark.parametrize(("offset", "order", "copies"), [(0, [0, 1], 0), (0, [1, 0], 2), (4, [0, 1], 2)])
def test_device_memory_is_bound_in_place_if_it_is_aligned_and_end_to_end(server, gpu, offset, order, copies):
    images = pixels(2)
    memory, _ = gpu.allocate(offset + images.nbytes)
    on_gpu = emulator.EmulatedArray(memory[offset:].view(np.float32).reshape(images.shape), GPU)
    on_gpu.memory[:] = images

    answers = execute(server, *(on_gpu[row : row + 1] for row in order))

    assert len(gpu.copies) == copies
    for answer, row in zip(answers, order, strict=True):
        assert_right(answer, images[row : row + 1])


def test_other_sizes_and_a_full_batch_start_another_execution(server):
    arrays = [pixels(3), pixels(1, 16, 64), pixels(2), pixels(2, 16, 64)]

    answers = execute(server, *arrays)

    assert sorted(batch_sizes(server)) == [2, 3, 3]
    for answer, images in zip(answers, arrays, strict=True):
        assert_right(answer, images)


@pytest.mark.parametrize("wrong", [pixels(1, 8), pixels(1, 72), pixels(5), pixels(1)[0], pixels(1).astype(np.float16)])
def test_a_request_outside_the_plans_range_is_refused_alone(server, wrong):
    refusal, answer = execute(server, wrong, pixels(1))

    assert isinstance(refusal, ValueError)
    assert "images: this plan takes float32 from [1, 3, 16, 16] to [4, 3, 64, 64]" in str(refusal)
    assert_right(answer, pixels(1))


def test_a_batch_too_large_for_the_gpu_runs_one_by_one(server, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "memory_limit", pixels(1).nbytes)

    first, failure, last = execute(server, pixels(1), pixels(2), pixels(1))

    assert isinstance(failure, MemoryError)
    assert_right(first, pixels(1))
    assert_right(last, pixels(1))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_batch_size: 4", "max_batch_size: 5", "expected model.plan to take batches of 1 to 5"),
        ('"images"', '"pixels"', r"expected the inputs of model.plan, \['images'\]"),
        ('"boxes"', '"corners"', "expected outputs of model.plan"),
        ('"scores" data_type: TYPE_FP32', '"scores" data_type: TYPE_FP16', "'scores': expected the type of model.plan"),
        ("KIND_GPU", "KIND_CPU", "needs an instance on a GPU"),
    ],
)
def test_a_config_that_does_not_fit_the_plan_fails_the_load(repository, gpu, tmp_path, old, new, cause):
    config = shutil.copytree(repository, tmp_path / "models") / "any_network" / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))

    with pytest.raises((ValueError, BoxsieveError), match=cause):
        EmulatedServer(tmp_path / "models").model("any_network")


@pytest.mark.parametrize(("shape", "cause"), [((1, -1, 4), "values do not change"), ((2, 6, 4), "a row for each of 1")])
def test_an_output_that_cannot_be_split_by_request_fails_the_load(repository, gpu, monkeypatch, shape, cause):
    monkeypatch.setattr(OnnxPlan, "set_input_shapes", lambda plan, _: dict.fromkeys(plan.outputs, shape))

    with pytest.raises(BoxsieveError, match=cause):
        EmulatedServer(repository).model("any_network")


def test_in_an_ensemble_only_the_photos_pixels_cross_to_the_gpu_as_bytes(server, gpu):
    server.ask("any", as_request(encode(photo("coffee"))))
    gpu.reset_counts()

    answer = server.ask("any", as_request(encode(photo("coffee", 96, 32))))

    assert answer["num_detections"] > 0
    assert gpu.copies == [PLACED_PHOTO.size + 16 * 48 * 4, 6 * 4]  # and the six numbers of the way back
    assert server.totals.host_inputs == 0


def test_a_released_export_for_tensorrt_gives_the_stored_answers(gpu):
    answer = EmulatedServer(STORED / "yolo_tensorrt").ask("yolo", request_for("yolo"), {"max_detections": 20})

    with np.load(STORED / "answers.npz") as stored:
        expected = {name: stored[f"yolo.{name}"] for name in answer}
    for row in range(2):
        assert_same_detections(detections_of(answer, row), detections_of(expected, row))


@pytest.mark.parametrize("backend", ['backend: "tensorrt"', 'platform: "tensorrt_plan"'])
def test_the_embedded_triton_hands_plans_to_this_step(repository, tmp_path, backend):
    config = shutil.copytree(repository / "any_network", tmp_path / "any_network") / "config.pbtxt"
    config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU").replace('backend: "tensorrt"', backend))

    with pytest.raises(BoxsieveError, match="a TensorRT plan needs an instance on a GPU"), Server([tmp_path]):
        pass
