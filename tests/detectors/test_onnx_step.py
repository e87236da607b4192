import numpy as np
import pytest
import torch

from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, save, yolo_rows

MODEL = TinyHead(yolo_rows)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    (folder / "1").mkdir()
    save(MODEL, folder / "1" / "model.onnx")
    return folder


def make_step(folder, input="pixels", output="output0", **parameters):
    tensor = TensorConfig("TYPE_FP32", (-1, -1, -1))
    return Model(
        ModelConfig("network", {"operator": "onnx", **parameters}, {input: tensor}, {output: tensor}, folder),
        Totals(),
        print,
    )


def test_a_request_that_the_graph_refuses_fails_alone(folder):
    pixels = torch.rand(2, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
    requests = [Request({"pixels": each.numpy()}, {}) for each in (pixels[:, :, :8], pixels)]

    refused, answer = make_step(folder, threads="1").execute(requests)

    assert "pixels" in str(refused)
    np.testing.assert_allclose(answer["output0"], MODEL(pixels), atol=1e-4)


def test_an_input_of_free_size_has_a_limit(folder):
    requests = [Request({"pixels": np.zeros((2, 3, height, WIDTH), np.float32)}, {}) for height in (HEIGHT + 1, HEIGHT)]

    refused, answer = make_step(folder, limit_input_values=str(3 * HEIGHT * WIDTH)).execute(requests)

    assert str(refused) == "pixels: an image has 18,720 values, over this model's limit_input_values of 18,432"
    assert list(answer) == ["output0"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"input": "images"}, r"expected the inputs of model.onnx, \['pixels'\]"),
        ({"output": "boxes"}, r"expected outputs of model.onnx, \['output0'\]"),
        ({"threads": "-1"}, "parameter 'threads'"),
    ],
)
def test_a_config_that_does_not_fit_the_graph_fails_the_load(folder, settings, cause):
    with pytest.raises(ValueError, match=cause):
        make_step(folder, **settings)
