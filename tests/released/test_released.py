"""What users stored and wrote with a release keeps working. `format_1` is from 2d2f954, and is never edited."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from boxsieve.serving.server import Server
from tests.released.record import requests
from tests.serving.live import Client

STORED = Path(__file__).with_name("format_1")
IMPORTS = {
    "serving.server": ["DEFAULT_CUDA_POOL_MB", "LOOPBACK", "Server", "exit_in_order"],
    "serving.config_text": ["parameter_text", "render", "write_model"],
    "serving.operator_config": ["operator_config"],
    "serving.stock_models": ["STOCK_PARAMETERS", "stock_configs"],
    "serving.instance": ["Instance"],  # users' own Triton images hold a copy of the model.py that imports it
    "serving.scheduling": [
        "INSTANCES",
        "MAX_BATCH_SIZE",
        "QUEUE_DELAY_MICROSECONDS",
        "QUEUE_SIZE",
        "QUEUE_TIMEOUT_SECONDS",
        "scheduling",
    ],
    "serving.tensors": ["FP16", "FP32", "INT32", "SERVED", "Keywords", "Served", "Tensor", "inputs_of"],
    "serving.step": ["Answer", "Request", "Step"],
    "serving.photos": ["FORMATS", "NotAPhotoError", "decode_photo", "open_photo"],
    "cli.client": ["Client", "Detection"],
    "cli.drawing": ["draw_detections"],
}


@pytest.fixture(scope="module")
def client():
    with Server([STORED / "yolo", STORED / "cut"]) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize("model", requests())
def test_a_stored_repository_gives_the_stored_answers(model, client):
    with np.load(STORED / "answers.npz") as stored:
        expected = {key.partition(".")[2]: stored[key] for key in stored if key.startswith(f"{model}.")}

    answer = client.ask(model, requests()[model])

    assert answer.keys() == expected.keys()
    tolerance = 0 if model == "yolo_preprocess" else 1e-3  # ONNX Runtime rounds by the processor
    for name, array in expected.items():
        assert answer[name].dtype == array.dtype
        np.testing.assert_allclose(answer[name], array, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("module", IMPORTS)
def test_released_imports_work(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", object())

    assert set(IMPORTS[module]) <= set(dir(importlib.import_module(f"boxsieve.{module}")))


def test_the_released_command_writes_the_stock_models(tmp_path):
    subprocess.run([sys.executable, "-m", "boxsieve.serving.stock_models", tmp_path], check=True)

    assert (tmp_path / "yolo_nms" / "config.pbtxt").is_file()
