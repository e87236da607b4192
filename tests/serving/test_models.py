"""The operator models, through a live Triton."""

import re
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from boxsieve import padded
from boxsieve.configs.config_text import render
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.stock_models import stock_configs
from boxsieve.launcher.installation import OPERATOR_MODELS
from boxsieve.launcher.probes import fetch
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.limits import SECONDS, OperatorLimits
from tests.serving.live import assert_same, metric, wait_for
from tests.serving.models import always_batching, two_step_ensemble
from tests.serving.traffic import MODELS, expected_answer, random_request, separate_boxes


def test_the_committed_configs_are_the_generated_ones():
    committed = {folder.name: (folder / "config.pbtxt").read_text() for folder in OPERATOR_MODELS.iterdir()}
    assert committed == {name: render(config) for name, config in stock_configs().items()}
    assert set(committed) == set(MODELS)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_answers_as_the_library_does(client, model):
    requests = [random_request(model, np.random.default_rng(seed)) for seed in range(24)]
    for request, answer in zip(requests, [client.send(*request) for request in requests], strict=True):
        expected = expected_answer(request)
        assert all(array.any() for name, array in expected.items() if name != "detection_extras")
        assert_same(answer.result(), expected)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "bbox_transform"])
def test_request_parameters_change_counts_and_not_shapes(client, model):
    _, tensors, _ = random_request(model, np.random.default_rng(0))
    whole = client.ask(model, tensors)
    (count,) = {"num_detections", "rpn_rois_num", "valid_count"} & whole.keys()
    assert (whole[count] > 2).all()
    for parameters, wanted in [({"max_detections": 2}, 2), ({"max_detections": 0}, 0), ({"score_threshold": 1.5}, 0)]:
        answer = client.ask(model, tensors, parameters)
        assert (answer[count] == wanted).all()
        assert {name: array.shape for name, array in answer.items()} == {k: v.shape for k, v in whole.items()}


def test_a_request_cannot_raise_the_limit(client):
    answer = client.ask("efficient_nms", separate_boxes([0.9] * 150), {"max_detections": 10**15})
    assert answer["num_detections"] == 100


def test_numbers_may_be_strings_and_other_parameters_are_ignored(client):
    parameters = {"score_threshold": "0.5", "max_detections": "2", "max_output_boxes": 1, "camera": "north"}
    answer = client.ask("efficient_nms", separate_boxes([0.2, 0.9, 0.6]), parameters)
    assert answer["detection_indices"][0, :3].tolist() == [1, 2, -1]


def test_json_over_http(server):
    inputs = [
        http.InferInput(name, array.shape, "FP32").set_data_from_numpy(array, binary_data=False)
        for name, array in separate_boxes([0.2, 0.9, 0.6]).items()
    ]
    with http.InferenceServerClient(server.http_url) as client:
        result = client.infer("efficient_nms", inputs, parameters={"score_threshold": 0.5})
    assert result.as_numpy("num_detections") == 2


def test_boxes_are_mapped_to_the_photo(client):
    to_photo = {"output_transform": np.float32([[2, 3, 1, -5]]), "output_size": np.float32([[20, 50]])}
    answer = client.ask("efficient_nms", separate_boxes([0.9, 0.8]) | to_photo)
    assert answer["detection_boxes"][0, :3].tolist() == [[1, 0, 21, 20], [41, 0, 50, 20], [0, 0, 0, 0]]


def test_no_stale_output_after_an_empty_result(client):
    assert client.ask("efficient_nms", separate_boxes([0.9, 0.8, 0.7]))["num_detections"] == 3
    for scores in ([0.01] * 3, []):
        tensors = {"boxes": np.ones((1, len(scores), 4), np.float32), "scores": np.float32([scores])[..., None]}
        answer = client.ask("efficient_nms", tensors)
        assert (answer.pop("detection_indices") == -1).all()
        assert not any(array.any() for array in answer.values())


def test_half_precision_and_boxes_per_class(client, load):
    config = operator_config(
        "half", "efficient_nms", fp16_inputs=["boxes", "scores"], input_dims={"boxes": [-1, -1, 4]}
    )
    boxes = np.float16([[[[0, 0, 400, 300], [0, 0, 9, 9]], [[8, 8, 408, 308], [20, 20, 29, 29]]]])
    answer = client.ask(load(config), {"boxes": boxes, "scores": np.float16([[[0.9, 0.7], [0.8, 0.6]]])})
    assert answer["detection_indices"][0, :4].tolist() == [0, 0, 1, -1]
    assert answer["detection_classes"][0, :3].tolist() == [0, 1, 1]


def test_oriented_boxes(client, load):
    model = load(operator_config("oriented", "yolo_nms", {"rotated": True, "max_det": 3}))
    rows = np.float32([[50, 50, 40, 8, 0.9, 0.5], [51, 50, 40, 8, 0.8, 0.5], [50, 50, 40, 8, 0.7, 2]])
    answer = client.ask(model, {"prediction": rows.T[None].copy(), "output_transform": np.float32([[2, 2, 1, 0]])})
    assert answer["detection_boxes"].tolist() == [[[101, 100, 80, 16, 0.5], [101, 100, 80, 16, 2], [0] * 5]]
    assert client.ask(model, {"prediction": rows.T[None].copy()}, {"iou_threshold": 0.99})["num_detections"] == 3


def test_anchors_come_from_the_config_unless_the_request_has_them(client, load):
    base = np.float32([[-20, -10, 20, 10], [-15, -15, 15, 15], [-10, -20, 10, 20]])
    model = load(operator_config("rpn", "generate_proposals", {"anchors": base, "anchor_strides": [16, 12]}))
    request = random_request("generate_proposals", np.random.default_rng(0))._replace(parameters={})
    assert_same(client.ask(model, request.tensors), expected_answer(request))

    tensors = {name: request.tensors[name] for name in ("scores", "bbox_deltas", "im_shape")}
    y, x = np.indices(tensors["scores"].shape[2:], np.float32)
    grid = np.stack([16 * x, 12 * y] * 2, -1)[:, :, None] + base
    expected = padded.generate_proposals(**tensors, anchors=grid, variances=np.ones_like(grid))
    assert_same(client.ask(model, tensors), expected._asdict())
    with pytest.raises(InferenceServerException, match="anchors: expected this input"):
        client.ask("generate_proposals", tensors)


def test_a_batch_is_one_engine_call_in_which_each_request_gets_its_own_answer(server, client, load):
    model = load(always_batching(operator_config("merging", "efficient_nms"), 32))
    requests = [separate_boxes([0.0] * index + [0.9, 0.4]) for index in range(32)]
    requests[7]["scores"] = requests[7]["scores"][:, 1:]
    answers = [
        client.send(model, tensors, {"score_threshold": (0.3, 0.5)[index % 2]})
        for index, tensors in enumerate(requests)
    ]
    for index, answer in enumerate(answers):
        if index == 7:
            assert "boxes: expected shape" in answer.exception().message()
            assert answer.exception().status() == "StatusCode.INVALID_ARGUMENT"
        else:
            assert answer.result()["num_detections"] == (2, 1)[index % 2]
            assert answer.result()["detection_boxes"][0, 0, 0] == 20 * index

    totals = {"engine_calls": 1, "images": 31, "candidates": 47, "detections": 47, "refusals": 1, "failures": 0}
    wait_for(lambda: totals == {name: metric(server.metrics_url, f"boxsieve_{name}_total", model) for name in totals})
    assert metric(server.metrics_url, "boxsieve_engine_seconds_total", model) > 0


def test_only_the_last_step_of_an_ensemble_takes_request_parameters(client, load):
    first = load(operator_config("first", "efficient_nms", {"max_output_boxes": 3}, ignore_request_parameters=True))
    chain = load(two_step_ensemble("chain", first, "efficient_nms"))
    tensors = separate_boxes([0.4, 0.3, 0.2]) | {"second_scores": np.float32([[[0.1], [0.9], [0.2]]])}
    answer = client.ask(chain, tensors, {"score_threshold": 0.5})
    assert (answer["first_count"], answer["num_detections"]) == (3, 1)

    nothing = client.ask(chain, {name: 0 * array for name, array in tensors.items()})
    assert (nothing["first_count"], nothing["num_detections"]) == (0, 0)


def test_a_misspelt_parameter_fails_the_load(load):
    with pytest.raises(InferenceServerException, match="unknown parameter 'iou_treshold'"):
        load(operator_config("misspelt", "efficient_nms", {"iou_treshold": 0.4}))


def test_the_examples_of_the_manual_run(server, load, repository, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text().replace("127.0.0.1:8001", server.grpc_url)
    monkeypatch.chdir(tmp_path)
    Path("my_models").symlink_to(repository)
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, {})
    load("my_rpn")


def test_the_manual_names_every_metric_and_states_the_limits(server):
    manual = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("serving.md", "models.md"))
    published = re.findall(r"^# TYPE (boxsieve_\w+)", fetch(server.metrics_url.split("/")[2], "/metrics"), re.MULTILINE)
    assert set(re.findall(r"^\| `(boxsieve_\w+)` \|", manual, re.MULTILINE)) == set(published)
    for name, default in (PhotoLimits()._asdict() | OperatorLimits()._asdict()).items():
        assert f"| `limit_{name}` | {default:,} |" in manual
    assert f"| `limit_seconds` | {SECONDS:g} |" in manual
