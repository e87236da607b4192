"""An operator model without Triton: what its config may say, and its limits."""

import numpy as np
import pytest

from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.stock_models import STOCK_PARAMETERS
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.serving.live import assert_same
from tests.serving.models import build_step
from tests.serving.traffic import MODELS, expected_answer, random_request

ANCHORS = {"anchors": [[0, 0, 9, 9]], "anchor_strides": [16, 16]}


def config_of(operator, parameters=None):
    return operator_config("model", operator, STOCK_PARAMETERS.get(operator, {}) | (parameters or {}))


def ask(config, shapes, parameters=None):
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    (answer,) = build_step(config).execute([Request(tensors, parameters or {})])
    return answer


@pytest.mark.parametrize("model", MODELS)
def test_outputs_have_the_shapes_and_types_that_the_config_declares(model):
    config, request = config_of(model), random_request(model, np.random.default_rng(0), images=2)
    (answer,) = build_step(config).execute([Request(request.tensors, request.parameters)])
    assert_same(answer, expected_answer(request))
    for output in config["output"]:
        array = answer[output["name"]]
        assert array.dtype == {"TYPE_FP32": np.float32, "TYPE_INT32": np.int32}[output["data_type"]]
        assert all(size in (-1, actual) for size, actual in zip([2, *output["dims"]], array.shape, strict=True))


@pytest.mark.parametrize(
    ("operator", "parameters"),
    [
        ("generate_proposals", ANCHORS | {"variances": [1, 1, 2, 2], "eta": 0.9, "pixel_offset": True}),
        (
            "generate_fpn_proposals",
            {"anchors": [[[0, 0, 9, 9]], [[0, 0, 9, 9]] * 3], "anchor_strides": [[4, 4], [8, 7]]},
        ),
        ("caffe2_generate_proposals", {"anchors": [[0, 0, 9, 9, 30]] * 3}),
        ("bbox_transform", {"rotated": True, "weights": [10, 10, 5, 5]}),
        ("box_with_nms_limit", {"score_thresh": [0.1] * 5, "rotated": True, "input_boxes_include_bg_cls": False}),
        ("box_with_nms_limit", {"soft_nms_enabled": True, "soft_nms_method": "gaussian", "cls_agnostic_bbox_reg": 1}),
        ("efficient_nms", {"background_class": 80, "pre_top_k": 5000, "score_activation": True, "box_coding": 1}),
        ("efficient_nms", {"score_threshold": [0.1, 0.2, 0.3], "max_output_boxes_per_class": None}),
        ("yolo_nms", {"classes": [0, 17], "objectness": True}),
        ("yolo_nms", {"nc": 3, "conf_thres": [0.1, 0.2, 0.3], "multi_label": True}),
        ("yolo_nms", {"rotated": True, "nc": 15}),
        ("yolo_nms", {"rotated": True, "objectness": True, "classes": [4]}),
        ("retinanet_nms", {"rotated": True}),
        ("get_valid_counts", {"score_index": 9, "id_index": -1}),
        ("tvm_nms", {"coord_start": 0, "score_index": 4, "id_index": 5}),
        ("combined_nms", {"pad_per_class": True, "score_threshold": -np.inf}),
    ],
)
def test_a_valid_config_loads(operator, parameters):
    assert build_step(config_of(operator, parameters)).execute([]) == []


@pytest.mark.parametrize(
    ("operator", "parameters", "cause"),
    [
        ("efficient_nms", {"operator": "batched_nms"}, "parameter 'operator'"),
        ("efficient_nms", {"nms": 0.5}, "unknown parameter 'nms'"),
        ("efficient_nms", {"class_agnostic": "yes"}, "parameter 'class_agnostic'"),
        ("efficient_nms", {"box_coding": 2}, "box_coding"),
        ("efficient_nms", {"limit_boxes": -1}, "parameter 'limit_boxes'"),
        ("efficient_nms", {"max_output_boxes": 10**8}, "'max_output_boxes'.*limit_output_values"),
        ("box_with_nms_limit", {"detections_per_im": 0}, "'detections_per_im': expected a positive limit"),
        ("onnx_nms", {"max_output_boxes_per_class": 0}, "'max_output_boxes_per_class': expected a positive limit"),
        ("generate_proposals", {"nms_thresh": 0}, "'post_nms_top_n'"),
        ("generate_proposals", {"anchors": [[0, 0, 9, 9]]}, "'anchor_strides'"),
        ("generate_proposals", ANCHORS | {"anchors": [[0, 0, 9, 9], [0, 0, 9]]}, "'anchors'"),
        ("generate_proposals", ANCHORS | {"anchors": [[0, 0, 9]]}, "anchors"),
        ("generate_fpn_proposals", {"anchor_strides": [[4, 4]]}, "anchor_strides"),
    ],
)
def test_a_wrong_parameter_fails_the_load_by_name(operator, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        build_step(config_of(operator, parameters))


@pytest.mark.parametrize(
    ("side", "change", "cause"),
    [
        ("input", {"name": "box"}, "unknown input 'box'"),
        ("input", {"optional": True}, "input 'boxes'"),
        ("input", {"data_type": "TYPE_STRING"}, "input 'boxes'"),
        ("output", {"name": "count"}, "unknown output 'count'"),
        ("output", {"data_type": "TYPE_INT64"}, "output 'num_detections'"),
        ("output", {"dims": [2]}, "output 'num_detections'"),
    ],
)
def test_a_wrong_tensor_fails_the_load_by_name(side, change, cause):
    config = config_of("efficient_nms")
    config[side][0] |= change
    with pytest.raises(ValueError, match=cause):
        build_step(config)


@pytest.mark.parametrize(
    ("limit", "needed"),
    [("boxes", 50), ("classes", 7), ("scores", 350), ("output_values", 1 + 7 * 7 * 10), ("comparisons", 77_000)],
)
def test_each_limit_is_configurable_and_inclusive(limit, needed):
    def answer(value):
        config = config_of("onnx_nms", {"max_output_boxes_per_class": 10, f"limit_{limit}": value})
        return ask(config, {"boxes": (2, 50, 4), "scores": (2, 7, 50)}, {f"limit_{limit}": 10**9})

    assert answer(needed)["num_detections"].all()
    assert f"has {needed:,} " in str(answer(needed - 1))
    assert f"limit_{limit} of {needed - 1:,}" in str(answer(needed - 1))


@pytest.mark.parametrize(
    ("operator", "parameters", "shapes", "limit"),
    [
        ("yolo_nms", {"classes": [1]}, {"prediction": (1, 2**40, 0)}, "classes"),
        ("yolo_nms", {"nc": 1}, {"prediction": (1, 100_000, 1)}, "output_values"),
        ("yolo_nms", {"rotated": True, "max_det": 1}, {"prediction": (1, 6, 100_000)}, "comparisons"),
        ("get_valid_counts", {}, {"data": (1, 0, 2**40)}, "output_values"),
        (
            "efficient_nms",
            {"max_output_boxes": 200_000},
            {"boxes": (1, 200_000, 4), "scores": (1, 200_000, 1)},
            "comparisons",
        ),
        (
            "efficient_nms",
            {"class_agnostic": True, "max_output_boxes_per_class": 1},
            {"boxes": (1, 200_000, 4), "scores": (1, 200_000, 1)},
            "comparisons",
        ),
    ],
)
def test_a_small_request_cannot_ask_for_much(operator, parameters, shapes, limit):
    assert f"limit_{limit}" in str(ask(config_of(operator, parameters), shapes))


def test_a_request_parameter_cannot_make_soft_nms_unbounded():
    config = config_of("box_with_nms_limit", {"soft_nms_enabled": True, "cls_agnostic_bbox_reg": True})
    shapes = {"scores": (1, 100_000, 2), "boxes": (1, 100_000, 4)}
    assert ask(config, shapes)["num_detections"] == 1
    assert "limit_comparisons" in str(ask(config, shapes, {"score_threshold": -1}))


@pytest.mark.parametrize(
    ("operator", "parameters", "shapes"),
    [
        ("efficient_nms", {}, {"boxes": (1, 76_725, 4), "scores": (1, 76_725, 90)}),  # EfficientDet-D1
        ("yolo_nms", {"multi_label": True}, {"prediction": (1, 84, 33_600)}),  # at 1280 x 1280
        ("yolo_nms", {"rotated": True}, {"prediction": (1, 20, 21_504)}),  # DOTA at 1024 x 1024
        (
            "box_with_nms_limit",
            {"soft_nms_enabled": True},
            {"scores": (1, 1000, 1204), "boxes": (1, 1000, 4816)},
        ),  # LVIS
        ("box_with_nms_limit", {"rotated": True}, {"scores": (1, 2000, 16), "boxes": (1, 2000, 80)}),  # DOTA
        ("onnx_nms", {"max_output_boxes_per_class": 30_000}, {"boxes": (1, 30_000, 4), "scores": (1, 1, 30_000)}),
    ],
)
def test_real_detectors_are_within_the_default_limits(operator, parameters, shapes):
    assert ask(config_of(operator, parameters), shapes, {"score_threshold": 2})["num_detections"] == 0


@pytest.mark.parametrize("model", MODELS)
def test_every_operator_stops_at_its_time_limit(model):
    step, rng = build_step(config_of(model, {"limit_seconds": 1e-9})), np.random.default_rng(0)
    request = random_request(model, rng, images=2)
    (answer,) = step.execute([Request(request.tensors, {"limit_seconds": 100})])
    assert isinstance(answer, ValueError)
    assert "limit_seconds of 1e-09" in str(answer)
    assert expected_answer(request)  # the limit does not outlast the call


@pytest.mark.parametrize("soft", [False, True])
def test_a_request_that_runs_out_of_time_midway_is_refused_alone(soft):
    """Boxes around one centre are all compared, and with areas that are denormal that takes minutes."""
    parameters = {"soft_nms_enabled": soft, "nms": 1.0, "detections_per_im": 200_000, "legacy_plus_one": False}
    limits = {"limit_comparisons": 10**15, "limit_seconds": 0.2}
    config, totals = config_of("box_with_nms_limit", parameters | limits | {"cls_agnostic_bbox_reg": True}), Totals()
    step = build_step(config, totals=totals)
    boxes = np.float32([-1, -1, 1, 1]) * np.linspace(1e-20, 2e-20, 200_000, dtype=np.float32)[None, :, None]
    slow = Request({"scores": np.ones((1, 200_000, 2), np.float32), "boxes": boxes}, {})
    quick = Request({"scores": np.ones((1, 1, 2), np.float32), "boxes": np.float32([[[0, 0, 9, 9]]])}, {})
    refusal, answer = step.execute([slow, quick])
    assert "limit_seconds of 0.2" in str(refusal)
    assert totals.engine_seconds >= 0.2
    assert answer["num_detections"] == 1


@pytest.mark.parametrize("seconds", [0, -1, "NaN", "soon"])
def test_a_time_limit_must_be_a_positive_number(seconds):
    with pytest.raises(ValueError, match="limit_seconds"):
        build_step(config_of("efficient_nms", {"limit_seconds": seconds}))
