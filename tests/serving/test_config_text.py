import math

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from boxsieve.configs.config_text import render
from boxsieve.steps.model_config import ModelConfig


def parse(config):
    return text_format.Parse(render(config), model_config_pb2.ModelConfig())


@pytest.mark.parametrize(
    "text",
    ['a" } backend: "python', "back\\slash\\", "two\nlines\r\n", "\x001\x7f\t", "chat noir é 猫 # 'x'", "", " " * 200],
)
def test_any_text_stays_text(text):
    step = {"model_name": text, "input_map": {text: text}}
    parsed = parse({"name": text, "parameters": {text: text}, "ensemble_scheduling": {"step": [step, step]}})
    assert (parsed.name, parsed.backend) == (text, "")
    assert {key: value.string_value for key, value in parsed.parameters.items()} == {text: text}
    assert [dict(each.input_map) for each in parsed.ensemble_scheduling.step] == [{text: text}] * 2


def test_messages_lists_and_constants():
    tensor = {"name": "x", "data_type": "TYPE_FP16", "dims": (-1, 4), "optional": True, "allow_ragged_batch": None}
    parsed = parse({"input": [tensor], "output": [], "dynamic_batching": {}})
    assert list(parsed.input) == [
        model_config_pb2.ModelInput(name="x", data_type="TYPE_FP16", dims=[-1, 4], optional=True)
    ]
    assert parsed.HasField("dynamic_batching")


def test_a_constant_cannot_carry_text():
    with pytest.raises(ValueError, match="data_type"):
        render({"input": [{"data_type": "TYPE_FP32 } x {"}]})


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (True, bool, True),
        (-math.inf, float, -math.inf),
        (np.float32(0.1), float, float(np.float32(0.1))),
        (np.eye(2), tuple[tuple[float, ...], ...], ((1, 0), (0, 1))),
        (None, int | None, None),
        ("123", str, "123"),
    ],
)
def test_parameters_read_back_as_written(value, kind, expected):
    text = parse({"parameters": {"p": value}}).parameters["p"].string_value
    assert ModelConfig("m", {"p": text}).parameter("p", kind) == expected
