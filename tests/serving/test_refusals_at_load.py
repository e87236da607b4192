"""What a request would be refused for fails the load, and only refusals are blamed on the client."""

import math
import pickle

import numpy as np
import onnx
import pytest

import boxsieve
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.stock_models import STOCK_PARAMETERS
from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.ops import OPERATORS
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig, parameter_text
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.serving.models import build_step
from tests.serving.test_operator_step import ANCHORS, config_of
from tests.serving.traffic import KEYWORDS, MODELS, random_request

SCORES = [(model, score) for model, (score, _) in KEYWORDS.items() if score]
OVERLAPS = [(model, iou) for model, (_, iou) in KEYWORDS.items() if iou]


@pytest.mark.parametrize("value", [50, 1.01, -0.1, math.inf])
@pytest.mark.parametrize(("model", "keyword"), OVERLAPS)
def test_an_iou_threshold_outside_0_to_1_fails_the_load(model, keyword, value):
    with pytest.raises(ConfigError, match=f"parameter '{keyword}': expected a number from 0 to 1"):
        build_step(config_of(model, {keyword: value}))


@pytest.mark.parametrize(("model", "keyword"), [*SCORES, *((model, "default_score_threshold") for model in MODELS)])
def test_an_infinite_score_threshold_fails_the_load(model, keyword):
    with pytest.raises(ConfigError, match=f"parameter '{keyword}': expected a finite number"):
        build_step(config_of(model, {keyword: math.inf}))


def test_so_does_one_among_those_of_the_classes():
    with pytest.raises(ConfigError, match="parameter 'score_thresh'"):
        build_step(config_of("box_with_nms_limit", {"score_thresh": [0.1, math.inf]}))


@pytest.mark.parametrize("model", MODELS)
def test_an_operators_own_defaults_may_be_written_out(model):
    keywords = OPERATORS[model].signature.parameters
    defaults = {
        key: keywords[key].default for key in KEYWORDS[model] if key and key not in STOCK_PARAMETERS.get(model, {})
    }
    assert build_step(config_of(model, defaults)).execute([]) == []


def sized(operator, parameters, dims):
    return operator_config("model", operator, STOCK_PARAMETERS.get(operator, {}) | parameters, input_dims=dims)


@pytest.mark.parametrize(
    ("operator", "parameters", "dims", "cause"),
    [
        ("efficient_nms", {"score_threshold": [0.1] * 3}, {"scores": [-1, 80]}, "score_threshold: expected 80 numbers"),
        ("efficient_nms", {"background_class": 80}, {"scores": [-1, 80], "boxes": [-1, -1, 4]}, "background_class"),
        ("efficient_nms", {}, {"boxes": [-1, 5]}, "boxes: expected shape"),
        ("efficient_nms", {}, {"boxes": [100, 4], "scores": [200, -1]}, "boxes: expected shape"),
        ("efficient_nms", {"limit_boxes": 99}, {"boxes": [100, 4], "scores": [100, 2]}, "limit_boxes of 99"),
        ("efficient_nms", {"limit_classes": 79}, {"scores": [-1, 80]}, "limit_classes of 79"),
        ("yolo_nms", {"nc": 81}, {"prediction": [84, -1]}, "nc: expected an integer from 0 to 80"),
        ("yolo_nms", {"classes": [80]}, {"prediction": [84, 8400]}, "classes: expected an integer from 0 to 79"),
        ("tvm_nms", {"score_index": 6}, {"data": [-1, 6]}, "score_index"),
        ("box_with_nms_limit", {}, {"scores": [-1, 81], "boxes": [-1, 4]}, "boxes: expected shape"),
        ("generate_proposals", ANCHORS, {"scores": [3, -1, -1], "bbox_deltas": [12, -1, -1]}, "anchors"),
    ],
)
def test_sizes_that_no_request_could_meet_fail_the_load(operator, parameters, dims, cause):
    with pytest.raises(ConfigError, match=f"no request could be served: .*{cause}"):
        build_step(sized(operator, parameters, dims))


@pytest.mark.parametrize("model", MODELS)
def test_fixing_any_sizes_of_a_good_request_keeps_the_config_good(model):
    rng = np.random.default_rng(0)
    for share in (0.2, 0.4, 0.5, 0.6, 0.8, 1) * 4:
        request = random_request(model, rng)
        dims = {
            name: [size if rng.random() < share else -1 for size in x.shape[1:]] for name, x in request.tensors.items()
        }
        (answer,) = build_step(sized(model, {}, dims)).execute([Request(request.tensors, {})])
        assert not isinstance(answer, Exception)


@pytest.mark.parametrize(
    ("parameters", "dims"), [({"limit_classes": 1, "limit_boxes": 1}, {}), ({}, {"boxes": [100, 80, 4]})]
)
def test_free_sizes_are_not_held_against_a_config(parameters, dims):
    assert build_step(sized("efficient_nms", parameters, dims)).execute([]) == []


def floats(*dims):
    return TensorConfig("TYPE_FP32", dims)


def load(parameters, inputs, outputs, **fields):
    texts = {name: parameter_text(value) for name, value in parameters.items()}
    return Model(ModelConfig("model", texts, inputs, outputs, **fields), Totals(), print)


KEPT = {"num_detections": TensorConfig("TYPE_INT32", (1,)), "detection_boxes": floats(3, 4)}
KEPT |= {"output_transform": floats(4), "output_size": floats(2)}
MASKS, KEYPOINTS = {"detection_masks": TensorConfig("TYPE_STRING", (3,))}, {"detection_keypoints": floats(3, 5, 3)}
FINISHING = {
    "corners": (
        {},
        {"detection_boxes": floats(3, 5)},
        {"detection_boxes": floats(3, 4), "detection_corners": floats(3, 4, 2)},
    ),
    "keypoints": (
        {"values_per_point": 2},
        {"keypoints": floats(7, 10), "detection_indices": TensorConfig("TYPE_INT32", (3,))},
        KEYPOINTS,
    ),
    "heatmap_keypoints": ({}, {"heatmaps": floats(3, 5, 6, 6), "rois": floats(3, 4)}, KEYPOINTS),
    "masks": ({"canvas_extent": [8, 8]}, {"prototypes": floats(2, 6, 6), "coefficients": floats(3, 2)}, MASKS),
    "pasted_masks": ({}, {"box_masks": floats(3, 6, 6)}, MASKS),
}


def finishing(operator, parameters=(), inputs=(), outputs=()):
    own_parameters, own_inputs, own_outputs = FINISHING[operator]
    parameters = {"operator": operator} | own_parameters | dict(parameters)
    return load(parameters, KEPT | own_inputs | dict(inputs), own_outputs | dict(outputs))


@pytest.mark.parametrize(
    ("operator", "change", "cause"),
    [
        ("corners", {"parameters": {"box_unit": 0}}, "box_unit"),
        ("corners", {"inputs": {"detection_boxes": floats(3, 4)}}, "detection_boxes"),
        ("corners", {"outputs": {"detection_boxes": floats(3, -1)}}, "detection_boxes"),
        ("corners", {"outputs": {"corners": floats(3, 4, 2)}}, "unknown output 'corners'"),
        ("keypoints", {"parameters": {"values_per_point": 3}}, r"'keypoints': expected shape \[R, 15\]"),
        ("keypoints", {"inputs": {"detection_indices": floats(3)}}, "detection_indices"),
        ("keypoints", {"outputs": {"detection_keypoints": floats(3, -1, 3)}}, "detection_keypoints"),
        ("heatmap_keypoints", {"outputs": {"detection_keypoints": floats(3, 17, 3)}}, "detection_keypoints"),
        ("heatmap_keypoints", {"inputs": {"rois": floats(3, 4)._replace(optional=True)}}, "rois"),
        ("masks", {"parameters": {"canvas_extent": [0, 8]}}, "canvas_extent"),
        ("masks", {"inputs": {"coefficients": floats(3, 32)}}, "coefficients"),
        ("masks", {"outputs": {"detection_masks": floats(3)}}, "detection_masks"),
        ("pasted_masks", {"outputs": {"detection_masks": TensorConfig("TYPE_STRING", (2,))}}, "detection_masks"),
        ("pasted_masks", {"inputs": {"num_detections": floats(1)}}, "num_detections"),
    ],
)
def test_a_finishing_step_that_could_not_answer_fails_the_load(operator, change, cause):
    with pytest.raises(ConfigError, match=cause):
        finishing(operator, **change)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("operator", FINISHING)
def test_wild_sizes_and_values_get_an_answer_or_a_refusal_from_a_finishing_step(operator):
    inputs, rng, outcomes = KEPT | FINISHING[operator][1], np.random.default_rng(0), []
    model = finishing(operator, inputs={name: x._replace(dims=(-1,) * len(x.dims)) for name, x in inputs.items()})
    for _ in range(400):
        tensors = {name: rng.uniform(1, 3, (1, *each.dims)).astype(each.dtype) for name, each in inputs.items()}
        array = tensors[name := rng.choice(list(tensors))]
        if rng.random() < 0.5:
            tensors[name] = array.take(range(rng.integers(9)), rng.integers(1, array.ndim), mode="wrap")
        else:
            wild = [-(2**31), -1, 7] if array.dtype.kind == "i" else [np.nan, np.inf, -np.inf, 3e38, -1e9, 0, 1e-40]
            array[rng.random(array.shape) < 0.5] = rng.choice(wild)
        (answer,) = model.execute([Request(tensors, {})])
        if isinstance(answer, Exception) and not isinstance(answer, RefusalError):
            raise answer
        outcomes.append(isinstance(answer, RefusalError))
    assert 20 < sum(outcomes) < 380


def test_a_keypoints_index_that_names_no_candidate_is_refused():
    tensors = {name: np.ones((1, *x.dims), x.dtype) for name, x in (KEPT | FINISHING["keypoints"][1]).items()}
    (answer,) = finishing("keypoints").execute([Request(tensors | {"detection_indices": np.int32([[-1, 0, 0]])}, {})])
    assert str(answer) == "detection_indices: expected 0 to 6, got -1"


@pytest.mark.parametrize("value", [0, -1, math.inf])
def test_a_pixel_range_that_gives_no_picture_fails_the_load(value):
    photo = {"image": TensorConfig("TYPE_STRING", (1,))}
    with pytest.raises(ConfigError, match="pixel_range"):
        load({"operator": "preprocess", "pixel_range": value}, photo, {"images": floats(3, 8, 8)})


@pytest.mark.parametrize(
    ("parameters", "declared", "cause"),
    [
        ({"limit_input_values": 0}, floats(3, -1), "limit_input_values"),
        ({}, floats(4, -1), r"input 'x': model.onnx takes tensor\(float\) \[3, -1\]"),
        ({}, floats(3), "input 'x'"),
        ({}, TensorConfig("TYPE_FP16", (3, -1)), "input 'x'"),
    ],
)
def test_a_network_that_could_take_no_request_fails_the_load(tmp_path, parameters, declared, cause):
    (tmp_path / "1").mkdir()
    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[N,3,W] x) => (float[N,3,W] y) { y = Identity(x) }'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "1" / "model.onnx")
    with pytest.raises(ConfigError, match=cause):
        load({"operator": "onnx"} | parameters, {"x": declared}, {"y": floats(3, -1)}, folder=tmp_path)


def test_a_fused_model_names_the_step_and_its_parameter():
    config = config_of("efficient_nms")
    inputs, outputs = (
        [each | {"tensor": each["name"]} for each in tensors] for tensors in (config["input"][:2], config["output"])
    )
    step = {"nms.operator": "efficient_nms", "nms.inputs": inputs, "nms.outputs": outputs, "nms.iou_threshold": 50}
    with pytest.raises(
        ConfigError, match="step 'nms': parameter 'iou_threshold': expected a number from 0 to 1, got 50"
    ):
        build_step(config | {"parameters": {"operator": "fused", "steps": ["nms"], **step}})


@pytest.mark.parametrize(("threshold", "kind"), [(-1, ValueError), ("high", TypeError)])
def test_the_librarys_refusals_are_the_released_types_and_carry_the_argument(threshold, kind):
    with pytest.raises(kind) as caught:
        boxsieve.efficient_nms(np.ones((1, 1, 4), "f"), np.ones((1, 1, 1), "f"), iou_threshold=threshold)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error), error.argument) == (caught.type, "iou_threshold")
        assert error.args == (f"iou_threshold: {error.reason}",)


@pytest.mark.parametrize(("threshold", "kind"), [(-1, ValueError), ("high", TypeError)])
def test_they_keep_their_types_out_of_a_data_loaders_worker(threshold, kind):
    torch = pytest.importorskip("torch")

    def collate(_):
        return boxsieve.efficient_nms(np.ones((1, 1, 4), "f"), np.ones((1, 1, 1), "f"), iou_threshold=threshold)

    with pytest.raises(kind, match="iou_threshold: expected"):
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))


def test_a_level_is_refused_under_its_served_name():
    tensors = random_request("generate_fpn_proposals", np.random.default_rng(0)).tensors
    tensors["bbox_deltas_3"] = tensors["bbox_deltas_3"][:, :5]
    (answer,) = build_step(config_of("generate_fpn_proposals")).execute([Request(tensors, {})])
    assert answer.argument == "bbox_deltas_3"


@pytest.mark.parametrize("operator", ["preprocess", "fused", "efficient_nms", *FINISHING])
def test_a_step_needs_the_batch_axis(operator):
    with pytest.raises(ConfigError, match="max_batch_size: expected at least 1"):
        load({"operator": operator}, {}, {}, max_batch_size=0)
