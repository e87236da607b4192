"""Graphs that end in EfficientNMS_TRT, through export and a live Triton."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from tritonclient.grpc.model_config_pb2 import DataType

import boxsieve
from boxsieve.launcher.server import Server
from boxsieve.torch import efficient_nms
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, parameters_of, read_configs, run
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.tiny_detectors import (
    BOXES,
    CLASSES,
    HEIGHT,
    PLUGIN_OUTPUTS,
    WIDTH,
    TinyHead,
    add_plugin_node,
    corners,
    save,
)
from tests.serving.live import Client

PHOTOS = [photo(name, WIDTH, HEIGHT) for name in ("coffee", "astronaut", "chelsea")]
PIXELS = torch.from_numpy(np.stack([channels_first(each) for each in PHOTOS]))
LIMIT = 40
ATTRIBUTES = {"score_threshold": 0.6, "iou_threshold": 0.45, "max_output_boxes": LIMIT}
ANCHORS = np.float32([[[8 + 4 * (index % 20), 10 + 10 * (index // 20), 20, 16] for index in range(BOXES)]])


def wrapper_nms(boxes, logits):
    return efficient_nms(boxes, logits.sigmoid(), iou_threshold=0.45, score_threshold=0.6, keep_top_k=LIMIT)


def with_wrapper(centres, sizes, logits, _):
    return wrapper_nms(corners(centres, sizes), logits)


def with_much_after_the_node(centres, sizes, logits, extras):
    """y before x; an output from before the node, and one that reads tensors from both sides of it."""
    dets, labels = wrapper_nms(corners(centres.flip(2), sizes.flip(2)), logits)
    return dets, dets[..., 4] * extras.reshape(len(extras), -1)[:, :1] + labels, extras


WRAPPED = TinyHead(with_wrapper)
BUSY = TinyHead(with_much_after_the_node, extras=2)
DELTAS = TinyHead(lambda centres, sizes, logits, deltas: (deltas.reshape(-1, BOXES, CLASSES, 4) / 8, logits), extras=12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    save(WRAPPED, folder / "wrapped.onnx", ["dets", "labels"])
    save(BUSY, folder / "busy.onnx", ["dets", "mixed:0", "extras"], batch=3)
    plugin = save(DELTAS, folder / "plugin.onnx", ["deltas", "logits"], batch=1)
    add_plugin_node(
        plugin, ANCHORS, box_coding=[1], background_class=[0], score_activation=1, class_agnostic=1, **ATTRIBUTES
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = {"wrapped": [], "busy": ["--box-format", "yxyx"], "plugin": []}
    with Server([export(folder / f"{name}.onnx", folder / name, *AS_YOLO, *flags[name]) for name in flags]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def test_detect_returns_the_eager_models_detections_in_the_photos_pixels(server, tmp_path, capsys):
    original = photo("coffee", 300, 100)  # 96 x 32 on the canvas, below 16 rows of grey
    original.save(tmp_path / "wide.png")
    canvas = Image.new("RGB", (WIDTH, HEIGHT), (114, 114, 114))
    canvas.paste(scaled(original, 96, 32), (0, 16))
    (dets,), (labels,) = WRAPPED(torch.from_numpy(channels_first(canvas))[None])
    real = dets[:, 4] > 0
    boxes = ((dets[real, :4].numpy() - [0, 16, 0, 16]) * 300 / 96).clip(0, [300, 100, 300, 100])
    capsys.readouterr()

    assert run("detect", tmp_path / "wide.png", "--model", "wrapped", "--url", server.grpc_url, "--json") == 0

    found = json.loads(capsys.readouterr().out)["detections"]
    actual = [[each[key] for each in found] for key in ("box", "score", "class_id")]
    assert len(found) >= 12
    assert_same_detections(actual, (boxes, dets[real, 4], labels[real]))


def test_the_tensor_model_keeps_the_graphs_tensors(client):
    metadata = client.get_model_metadata("wrapped_tensor")
    dets, labels = WRAPPED(PIXELS)

    answer = client.ask("wrapped_tensor", {"pixels": PIXELS.numpy()})

    assert [(each.name, each.datatype, each.shape) for each in (*metadata.inputs, *metadata.outputs)] == [
        ("pixels", "FP32", [-1, 3, HEIGHT, WIDTH]),
        ("dets", "FP32", [-1, LIMIT, 5]),
        ("labels", "INT32", [-1, LIMIT]),
        ("revision", "INT32", [-1, 1]),
    ]
    np.testing.assert_allclose(answer["dets"], dets, atol=1e-3)
    np.testing.assert_array_equal(answer["labels"], labels.numpy(), strict=True)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_whatever_follows_the_node_still_runs_and_a_fixed_batch_may_be_smaller(client, batch):
    answer = client.ask("busy_tensor", {"pixels": PIXELS[:batch].numpy()})

    for name, expected in zip(["dets", "mixed:0", "extras"], BUSY(PIXELS[:batch]), strict=True):
        np.testing.assert_allclose(answer[name], expected, atol=1e-3)


def test_photos_get_x_before_y_from_a_graph_with_y_first(client):
    dets = BUSY(PIXELS[:1])[0][0].numpy()

    boxes, _, _ = detections_of(client.ask("busy", as_request(encode(PHOTOS[0]))))

    np.testing.assert_allclose(boxes, dets[dets[:, 4] > 0][:, [1, 0, 3, 2]].clip(0, [WIDTH, HEIGHT] * 2), atol=1e-3)


def test_anchors_and_attributes_become_the_operators(client, folder):
    deltas, logits = (each.numpy() for each in DELTAS(PIXELS[:1]))
    settings = {"box_coding": 1, "background_class": 0, "score_activation": True, "class_agnostic": True}
    expected = boxsieve.efficient_nms(deltas, logits, ANCHORS, **ATTRIBUTES, **settings)

    answer = client.ask("plugin_tensor", {"pixels": PIXELS[:1].numpy()})

    assert expected.num_detections.item() >= 5
    for name, values in zip(PLUGIN_OUTPUTS, expected, strict=False):
        np.testing.assert_allclose(answer[name], values, atol=1e-3)
        assert (answer[name].dtype, answer[name].shape) == (PLUGIN_OUTPUTS[name], values.shape)
    configs = read_configs(folder / "plugin")
    assert "plugin_outputs" not in configs
    assert parameters_of(configs["plugin_nms"])["iou_threshold"] == "0.45"


@pytest.mark.parametrize("name", ["wrapped", "busy", "plugin"])
def test_each_graph_exports_for_tensorrt_without_the_plugin(folder, name, tmp_path):
    repository = export(folder / f"{name}.onnx", tmp_path / "models", *AS_YOLO, *FOR_TENSORRT, "--fp16")

    assert read_configs(repository)[f"{name}_network"].backend == "tensorrt"
    graphs = [onnx.load(path).graph for path in repository.glob("*/1/model.onnx")]
    assert "EfficientNMS_TRT" not in {node.op_type for graph in graphs for node in graph.node}


def test_a_graph_of_the_newer_exporter_is_cut_too(tmp_path):
    path = save(WRAPPED, tmp_path / "new.onnx", ["dets", "labels"], dynamo=True)

    tensor_model = read_configs(export(path, tmp_path / "models", *AS_YOLO))["new_tensor"]

    assert tensor_model.max_batch_size == 8
    assert [(each.name, each.dims) for each in tensor_model.output] == [
        ("dets", [LIMIT, 5]),
        ("labels", [LIMIT]),
        ("revision", [1]),
    ]


def test_a_half_precision_graph_keeps_its_types(tmp_path):
    model = TinyHead(lambda centres, sizes, logits, _: (corners(centres, sizes).half(), logits.sigmoid())).half()
    path = save(model, tmp_path / "half.onnx", ["b", "s"], example=PIXELS.half())
    add_plugin_node(path, outputs=PLUGIN_OUTPUTS | {"boxes": np.float16, "scores": np.float16}, **ATTRIBUTES)

    tensor_model = read_configs(export(path, tmp_path / "models", *AS_YOLO))["half_tensor"]

    types = [DataType.Name(each.data_type) for each in (*tensor_model.input, *tensor_model.output)]
    assert types == ["TYPE_FP16", "TYPE_INT32", "TYPE_FP16", "TYPE_FP16", "TYPE_INT32", "TYPE_INT32"]


def test_boxes_that_change_after_the_node_must_be_described(tmp_path, capsys):
    path = save(TinyHead(lambda *parts: with_wrapper(*parts)[0] * 2), tmp_path / "scaled.onnx")

    assert run("export", path, "--out", tmp_path / "models", *AS_YOLO) == 1

    assert "it changes the boxes after its EfficientNMS_TRT node" in capsys.readouterr().err
    export(path, tmp_path / "models", *AS_YOLO, "--box-units", "pixels")


@pytest.mark.parametrize(
    ("attributes", "flags", "cause"),
    [
        ({**ATTRIBUTES, "keep_top_k": 5}, [], "attribute 'keep_top_k' is unknown"),
        ({"score_threshold": 0.5, "iou_threshold": 0.5}, [], "has no max_output_boxes: give one with --max-detections"),
        (ATTRIBUTES, ["--layout", "yolo"], "--layout does not apply to a graph with an EfficientNMS_TRT node"),
    ],
)
def test_a_node_that_is_not_understood_is_refused(attributes, flags, cause, tmp_path, capsys):
    path = add_plugin_node(save(DELTAS, tmp_path / "model.onnx", ["deltas", "logits"]), **attributes)

    assert run("export", path, "--out", tmp_path / "models", *flags) == 1

    assert cause in capsys.readouterr().err
