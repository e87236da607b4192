"""With `reshape` in its config, Triton hands a model another shape than the `dims` that clients send."""

import numpy as np
import onnx
import pytest

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher.server import Server
from tests.detectors.samples import as_request, encode, photo
from tests.serving.live import Client
from tests.serving.traffic import separate_boxes


def tensor(name, data_type, dims, reshape=None):
    return {"name": name, "data_type": data_type, "dims": dims} | (
        {} if reshape is None else {"reshape": {"shape": reshape}}
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    models = tmp_path_factory.mktemp("reshaped")
    flat = [tensor("boxes", "TYPE_FP32", [12], [3, 4]), tensor("scores", "TYPE_FP32", [3], [3, 1])]
    write_model(models, operator_config("nms", "efficient_nms", instances=1) | {"input": flat})
    for operator, given, output in (
        ("onnx", tensor("x", "TYPE_FP32", [6], [2, 3]), tensor("y", "TYPE_FP32", [2, 3])),
        ("preprocess", tensor("image", "TYPE_STRING", [1], []), tensor("images", "TYPE_FP32", [3, 8, 8])),
    ):
        config = {"name": operator, "backend": "boxsieve", "max_batch_size": 2, "parameters": {"operator": operator}}
        write_model(models, config | {"input": [given], "output": [output]})
    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[N,2,3] x) => (float[N,2,3] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), models / "onnx" / "1" / "model.onnx")
    with Server([models]) as server, Client(server.grpc_url) as client:
        yield client


def test_an_operator_takes_flat_tensors(client):
    flat = {name: array.reshape(1, -1) for name, array in separate_boxes([0.9] * 3).items()}
    assert client.ask("nms", flat)["num_detections"] == 3


def test_a_network_does_too(client):
    assert client.ask("onnx", {"x": np.float32([range(6)])})["y"].tolist() == [[[0, -1, -2], [-3, -4, -5]]]


def test_a_photo_may_be_a_scalar(client):
    assert client.ask("preprocess", as_request(encode(photo("coffee"))))["images"].shape == (1, 3, 8, 8)
