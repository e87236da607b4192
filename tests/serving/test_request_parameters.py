"""A request's parameters are applied or refused, on both engines. `tests/released` asks a live server."""

import json

import numpy as np
import pytest

from boxsieve.client.options import read_options
from boxsieve.configs.stock_models import stock_configs
from boxsieve.core.errors import RefusalError
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests import emulator
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.test_preprocess import make_step
from tests.serving.models import build_step
from tests.serving.test_operator_step import config_of

GPU = 1
NAMES = ["ant", "bee", "cow", "7"]
# The best box is a cow, and hides the best bee from any NMS that ignores classes.
BOXES = np.float32([[0, 0, 50, 50], [1, 0, 51, 50], [100, 0, 150, 50], [200, 0, 250, 50], [300, 0, 350, 50]])
CLASSES, SCORES = np.int32([2, 1, 1, 3, 2]), np.float32([0.9, 0.8, 0.4, 0.3, 0.1])
TABLE = np.eye(len(NAMES), dtype=np.float32)[CLASSES] * SCORES[:, None]
CENTRED = np.c_[(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]]
ROWS = {"data": np.c_[CLASSES, SCORES, BOXES], "valid_count": np.int32([5]), "indices": np.arange(5, dtype=np.int32)}
CAFFE2 = {"cls_agnostic_bbox_reg": True}
NO_BACKGROUND = CAFFE2 | {"output_classes_include_bg_cls": False}
CASES = {
    "yolo": ("yolo_nms", {}, {"prediction": np.c_[CENTRED, TABLE].T}),
    "yolo multi_label": ("yolo_nms", {"multi_label": True}, {"prediction": np.c_[CENTRED, TABLE].T}),
    "yolo agnostic": ("yolo_nms", {"agnostic": True}, {"prediction": np.c_[CENTRED, TABLE].T}),
    "efficient": ("efficient_nms", {}, {"boxes": BOXES, "scores": TABLE}),
    "combined": ("combined_nms", {}, {"boxes": BOXES[:, None], "scores": TABLE}),
    "onnx": ("onnx_nms", {}, {"boxes": BOXES, "scores": TABLE.T}),
    "tvm_all_class": ("tvm_all_class_nms", {}, {"boxes": BOXES, "scores": TABLE.T}),
    "caffe2": ("box_with_nms_limit", CAFFE2, {"boxes": BOXES, "scores": TABLE}),
    "caffe2 shifted": ("box_with_nms_limit", NO_BACKGROUND, {"boxes": BOXES, "scores": np.c_[0 * SCORES, TABLE]}),
    "tvm": ("tvm_nms", {}, ROWS),
    "tvm agnostic": ("tvm_nms", {"force_suppress": True}, ROWS),
    "retinanet": ("retinanet_nms", {}, {"scores": SCORES, "boxes": BOXES.ravel(), "classes": CLASSES * 1.0}),
}
CHOICES = [  # the client's keywords, and the rows that they give
    ({"classes": ["bee"], "max_detections": 1}, [1]),
    ({"classes": ["bee", 3]}, [1, 2, 3]),
    ({"classes": "7"}, [3]),
    ({"classes": ["2"]}, [0]),
    ({"classes": []}, []),
    ({"class_thresholds": {"cow": 0.95}}, [1, 2, 3]),
    ({"class_thresholds": {2: 0.05, "bee": 0.85}}, [0, 3, 4]),
    ({"classes": np.int64([1, 3]), "class_thresholds": {"bee": np.float32(0.5), "cow": 0}}, [1, 3]),
]


def batch_of_one(tensors):
    return {name: np.array(x[None], x.dtype if x.dtype == np.int32 else np.float32) for name, x in tensors.items()}


def ask(case, parameters, **settings):
    operator, keywords, tensors = CASES[case]
    (answer,) = build_step(config_of(operator, keywords | settings)).execute(
        [Request(batch_of_one(tensors), parameters)]
    )
    return answer


def rows_of(answer):
    return answer["detection_indices"][0, : answer["num_detections"].item()].tolist()


@pytest.mark.parametrize("device_id", [None, GPU], ids=["cpu", "emulated"])
@pytest.mark.parametrize("case", CASES)
def test_classes_are_chosen_before_nms_and_the_limit_for_each_request_of_a_batch(case, device_id):
    (operator, keywords, tensors), totals = CASES[case], Totals()
    with emulator.install():
        model = build_step(config_of(operator, keywords | {"class_names": NAMES}), device_id, totals)
        tensors = {name: emulator.upload(x, GPU) if device_id else x for name, x in batch_of_one(tensors).items()}
        parameters = [read_options({"score_threshold": 0.2, **choice}).parameters for choice, _ in CHOICES]
        answers = model.execute([Request(tensors, each) for each in parameters])

    assert list(map(rows_of, answers)) == [rows for _, rows in CHOICES]
    assert totals.engine_calls == 1


def test_a_request_narrows_the_classes_of_the_config_and_keeps_its_other_thresholds():
    assert rows_of(ask("yolo", {"classes": "[1, 2]"}, classes=[2, 3])) == [0]
    assert rows_of(ask("yolo", {"class_thresholds": '{"2": 0.05}'}, conf_thres=[0.5, 0.5, 0.95, 0.2])) == [0, 1, 3, 4]
    assert rows_of(ask("tvm", {"class_thresholds": '{"1": 0.5}'})) == [0, 1, 3, 4]  # it has no threshold of its own


def test_a_name_stands_for_all_its_classes_and_comes_before_an_id():
    assert rows_of(ask("yolo", {"classes": '["x"]'}, class_names=["ant", "x", "cow", "x"])) == [1, 2, 3]
    digits = {"class_names": ["1", "2", "3", "4"]}
    assert rows_of(ask("yolo", read_options({"class_thresholds": {"2": 1}}).parameters, **digits)) == [0, 3]
    assert rows_of(ask("yolo", read_options({"class_thresholds": {2: 1}}).parameters, **digits)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"classes": '["Cows"]'}, "no class is called 'Cows': the nearest are 'cow', "),
        ({"class_thresholds": '{"be": 0.5}'}, "the nearest are 'bee', "),
        ({"classes": "[4]"}, "expected class ids from 0 to 3, got 4"),
        ({"classes": "[-1]"}, "from 0 to 3, got -1"),
        ({"classes": "bee"}, 'such as ["person", 2]'),
        ({"classes": 1}, "expected JSON text"),
        ({"classes": "[1.5]"}, "expected JSON text"),
        ({"classes": "[true]"}, "expected JSON text"),
        ({"classes": "[" * 100_000}, "expected JSON text"),
        ({"classes": json.dumps([1] * 400_000)}, "expected at most 1,048,576 characters"),
        ({"class_thresholds": "[0.5]"}, 'such as {"person": 0.6}'),
        ({"class_thresholds": '{"bee": NaN}'}, "expected a finite number"),
        ({"class_thresholds": '{"bee": null}'}, "expected a finite number"),
        ({"class_thresholds": '{"bee": 0.5, "1": 0.6}'}, "expected one threshold"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_parameter_that_cannot_be_applied_is_refused(parameters, words):
    refusal = ask("yolo", parameters, class_names=NAMES)
    assert isinstance(refusal, RefusalError)
    assert str(refusal).startswith(f"request parameter '{next(iter(parameters))}'")
    assert words in str(refusal)


@pytest.mark.parametrize(
    ("ours", "others"),
    [
        ("score_threshold", ["conf_thres", "conf", "scoreThreshold", "score_treshold"]),
        ("iou_threshold", ["iou", "iou-thres", "nms_thresh", "NMS_IOU_THRESHOLD"]),
        ("max_detections", ["max_det", "max_output_boxes", "detections_per_img"]),
        ("classes", ["class_ids"]),
        ("class_thresholds", ["class_threshold"]),
    ],
)
def test_a_photo_model_refuses_another_name_for_a_parameter_and_leaves_the_rest_alone(ours, others):
    model, tensors = make_step(), as_request(encode(photo("coffee", 32, 32)))
    unrelated = dict.fromkeys(["tenant", "top_k", "crop_score_threshold", "mask_threshold", "class", "scale"], 1)
    answer, *refusals = model.execute([Request(tensors, each) for each in [unrelated, *({x: 1} for x in others)]])

    assert "images" in answer
    assert list(map(str, refusals)) == [
        f"request parameter '{name}': there is none of this name: use '{ours}'" for name in others
    ]


def test_a_model_without_names_or_without_classes_says_so():
    assert "no parameter class_names, so use ids" in str(ask("yolo", {"classes": '["bee"]'}))
    assert "from 0 to 3, got 4" in str(ask("caffe2 shifted", {"classes": "[4]"}))
    assert "from 0 to 32767, got 999999999" in str(ask("tvm", {"classes": "[999999999]"}))
    request = Request(batch_of_one({"data": ROWS["data"]}), {"classes": "[1]"})
    assert "outputs have no classes" in str(*build_step(stock_configs()["get_valid_counts"]).execute([request]))


@pytest.mark.parametrize("keywords", [{"score_threshold": 50}, {"class_thresholds": {"bee": -1}}, {"classes": [0.5]}])
def test_the_client_refuses_before_it_sends(keywords):
    with pytest.raises(RefusalError, match=next(iter(keywords))):
        read_options(keywords)


@pytest.mark.parametrize("case", ["combined", "onnx", "tvm_all_class"])
def test_a_stock_model_suppresses_boxes_in_pixels_at_an_iou_of_a_half(case):
    operator, _, tensors = CASES[case]
    boxes = np.float32([[0, 0, 100, 100], [0, 0, 100, 60], [0, 0, 100, 40]])
    shaped = {"boxes": boxes.reshape(-1, *tensors["boxes"].shape[1:]), "scores": np.float32([[0.9, 0.8, 0.7]])}
    shaped["scores"] = shaped["scores"].T if case == "combined" else shaped["scores"]
    (answer,) = build_step(stock_configs()[operator]).execute([Request(batch_of_one(shaped), {})])
    assert rows_of(answer) == [0, 2]
    assert answer["detection_boxes"][0, :2].tolist() == boxes[[0, 2]].tolist()


@pytest.mark.parametrize("device_id", [None, GPU], ids=["cpu", "emulated"])
def test_the_stock_yolo_model_refuses_a_transposed_head(device_id):
    rng = np.random.default_rng(0)
    pixels, fractions = np.c_[rng.uniform(9, 600, (100, 4)), rng.random((100, 8))], rng.random((2100, 84))
    heads = [pixels, fractions, pixels.T, fractions.T, pixels[:3].T]
    with emulator.install():
        batch = [batch_of_one({"prediction": head})["prediction"] for head in heads]
        requests = [Request({"prediction": emulator.upload(x, GPU) if device_id else x}, {}) for x in batch]
        first, second, *answers = build_step(stock_configs()["yolo_nms"], device_id).execute(requests)
    assert "it reads as 12 boxes of 96 classes, with a score of 5" in str(first)
    assert "it reads as 84 boxes of 2096 classes: swap its last two axes" in str(second)
    assert all(answer["num_detections"] > 0 for answer in answers)
