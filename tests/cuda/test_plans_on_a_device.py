"""The plan step, fused models and ensembles against the CPU export's answers.

On a GPU the network is a TensorRT plan where that is installed, and else torch's. The emulated runs check these tests.
"""

import contextlib
import json

import numpy as np
import onnxruntime
import pytest
from google.protobuf.json_format import MessageToDict

from boxsieve.backend.triton_config import read_config
from boxsieve.bench import gpu_rig, photo_models
from boxsieve.bench.torch_network import INPUT, write_network
from boxsieve.cuda.spaces import device_space
from boxsieve.detectors.export import export
from boxsieve.launcher import repositories
from boxsieve.launcher.server import Server
from boxsieve.steps.model import Model
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests import emulator
from tests.cuda.emulated_rig import EMULATED_RIG
from tests.cuda.test_live_triton import ask_through_shared_memory
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.devices import gpu_device
from tests.serving.live import Client, metric, wait_for

PHOTOS = [encode(photo(name), "JPEG") for name in ("coffee", "astronaut", "chelsea")]
TENSORS = [photo_models.prepare_in_process(each)[0] for each in PHOTOS]
REQUESTS = {"": [as_request(each) for each in PHOTOS], "_tensor": [{INPUT: each} for each in TENSORS]}
PIXELS = 0.2  # a GPU's convolutions round to TF32


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return write_network(tmp_path_factory.mktemp("network") / "network.onnx")


@pytest.fixture(scope="module")
def expected(network):
    """The CPU export's answer to each of `REQUESTS`."""
    export(str(network), network.with_name("cpu"), photo_models.OPTIONS, name="cpu", fuse=True)
    return {
        suffix: load(network.with_name("cpu") / f"cpu{suffix}").execute([Request(each, {}) for each in requests])
        for suffix, requests in REQUESTS.items()
    }


@pytest.fixture(scope="module", params=["emulated", "gpu"])
def rig(request):
    if request.param == "gpu":
        gpu_device()
    with emulator.install() if request.param == "emulated" else contextlib.nullcontext():
        yield EMULATED_RIG if request.param == "emulated" else gpu_rig.this_machine()


@pytest.fixture(scope="module")
def exports(rig, network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {name: rig.export(network, folder / name, name, fuse=name == "fused") for name in ("fused", "ensemble")}


def load(folder, rig=None):
    config = MessageToDict(repositories.read_config(folder), preserving_proto_field_name=True)
    arguments = {"model_config": json.dumps(config), "model_name": folder.name, "model_repository": folder}
    arguments |= {"model_version": "1", "model_instance_kind": "GPU" if rig else "CPU", "model_instance_device_id": 0}
    return Model(read_config(arguments), Totals(), pytest.fail, rig and rig.load_plan)


def assert_close(answer, expected):
    assert_same_detections(detections_of(answer), detections_of(expected), PIXELS)


def test_an_answer_for_another_photo_would_show(expected):
    first, *others = expected["_tensor"]
    for other in others:
        assert np.abs(detections_of(first)[0][0] - detections_of(other)[0][0]).min() > 5 * PIXELS


def test_the_plan_step_joins_host_and_device_inputs(rig, exports, network):
    model, session = load(exports["ensemble"] / "ensemble_network", rig), onnxruntime.InferenceSession(network)
    space, batch = device_space(0), [TENSORS[0], np.concatenate(TENSORS[1:]), TENSORS[1]]

    answers = model.execute([Request({INPUT: x}, {}) for x in (batch[0], space.adopt(batch[1]), batch[2])])

    for answer, images in zip(answers, batch, strict=True):
        (output,) = answer.values()
        np.testing.assert_allclose(space.to_numpy(output), session.run(None, {INPUT: images})[0], atol=PIXELS)


@pytest.mark.parametrize("suffix", REQUESTS)
def test_a_fused_model_answers_a_batch_and_then_each_request_alone(rig, exports, expected, suffix):
    model = load(exports["fused"] / f"fused{suffix}", rig)

    together = model.execute([Request(each, {}) for each in REQUESTS[suffix]])
    apart = [model.execute([Request(each, {})])[0] for each in REQUESTS[suffix]]

    for answer, wanted in zip(together + apart, expected[suffix] * 2, strict=True):
        assert_close(answer, wanted)


@pytest.mark.parametrize("form", ["fused", "ensemble"])
def test_behind_triton(rig, exports, expected, form):
    repeats = 1 if rig is EMULATED_RIG else 20  # on a GPU, batches of both instances overlap
    with Server([exports[form]], client_shared_memory=True) as server, Client(server.grpc_url) as client:
        for suffix, requests in REQUESTS.items():
            answers = [client.send(form + suffix, each) for each in requests * repeats]
            for answer, wanted in zip(answers, expected[suffix] * repeats, strict=True):
                assert_close(answer.result(), wanted)
        for place in rig.transports.values():
            answer = ask_through_shared_memory(client, f"{form}_tensor", REQUESTS["_tensor"][1], place)
            assert_close(answer, expected["_tensor"][1])
        if form == "ensemble" and rig is not EMULATED_RIG:  # the network's output never went through the host
            images = 2 * len(PHOTOS) * repeats + len(rig.transports)
            wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", "ensemble_nms") == images)
            assert metric(server.metrics_url, "boxsieve_host_inputs_total", "ensemble_nms") == 0
