from collections.abc import Sequence
from typing import Literal

import pytest

from boxsieve.backend.triton_config import read_config
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.limits import read_limits
from boxsieve.steps.model_config import ModelConfig


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("1", float, 1.0),
        (" 1e-3\n", float, 0.001),
        ("0", bool, False),
        ("gaussian", Literal["linear", "gaussian"], "gaussian"),
        ("[0.5, 1]", float | Sequence[float], (0.5, 1.0)),
        ("null", Sequence[int] | None, None),
    ],
)
def test_a_parameter_gets_its_type(text, kind, expected):
    value = ModelConfig("m", {"p": text}).parameter("p", kind)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ture", bool),
        ("2", bool),
        ("1.5", int),
        ("true", int),
        ("0,5", float),
        ("NaN", float),
        ("9" * 400, float),
        ("", float),
        ("cubic", Literal["linear", "gaussian"]),
        ("[1, 2, 3]", tuple[float, float]),
        ('[1, "a"]', Sequence[float]),
    ],
)
def test_an_ill_typed_parameter_is_named(text, kind):
    with pytest.raises(ValueError, match="parameter 'p': expected"):
        ModelConfig("m", {"p": text}).parameter("p", kind)


def test_missing_and_unknown_parameters_are_named():
    config = ModelConfig("m", {"score_tresh": "0.5", "FORCE_CPU_ONLY_INPUT_TENSORS": "no"})
    assert config.parameter("score_thresh", float, 0.05) == 0.05
    with pytest.raises(ValueError, match="parameter 'nms' is missing"):
        config.parameter("nms", float)
    with pytest.raises(ValueError, match="unknown parameter 'score_tresh': did you mean 'score_thresh'"):
        config.reject_unread_parameters()


@pytest.mark.parametrize(("kind", "device_id"), [("GPU", 3), ("CPU", None), ("MODEL", None)])
def test_the_device_is_the_one_that_triton_assigns(kind, device_id):
    arguments = {
        "model_config": '{"max_batch_size": 4, "input": [], "output": []}',
        "model_instance_kind": kind,
        "model_instance_device_id": "3",
        "model_name": "m",
        "model_repository": "m",
        "model_version": "1",
    }
    assert read_config(arguments).device_id == device_id


def test_photo_limits_are_inclusive_and_configurable():
    limits = read_limits(ModelConfig("m", {"limit_photo_bytes": "10", "limit_photo_pixels": "12"}), PhotoLimits)
    limits.check_bytes("image", 10)
    limits.check_pixels("image", 3, 4)
    with pytest.raises(ValueError, match=r"image: .* 11 bytes.*limit_photo_bytes of 10"):
        limits.check_bytes("image", 11)
    with pytest.raises(ValueError, match=r"13 x 1 .*limit_photo_pixels of 12"):
        limits.check_pixels("image", 13, 1)
    with pytest.raises(ValueError, match="'limit_photo_bytes': expected a positive"):
        read_limits(ModelConfig("m", {"limit_photo_bytes": "0"}), PhotoLimits)
