"""Graphs with a dynamic height and width."""

import numpy as np
import pytest
import torch

import boxsieve
from boxsieve.launcher.server import Server
from boxsieve.torch import efficient_nms
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, read_configs, run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.tiny_detectors import AnySize, save_any_size
from tests.serving.live import Client

LIMIT = 10


def with_masks(boxes, scores, maps):
    dets, _ = efficient_nms(boxes, scores, keep_top_k=LIMIT)
    return dets, maps * dets[:, :1, 4:, None]


CUT, RAW = AnySize(with_masks), AnySize(lambda boxes, scores, _: (boxes, scores))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("free")
    save_any_size(CUT, folder / "cut.onnx", ["dets", "masks"])
    save_any_size(RAW, folder / "raw.onnx", ["b", "s"])
    return folder


@pytest.fixture(scope="module")
def client(folder):
    cut = export(folder / "cut.onnx", folder / "cut", *AS_YOLO, "--size", "32x48")
    raw = export(folder / "raw.onnx", folder / "raw", *AS_YOLO, "--size", "32x48", "--box-format", "xyxy")
    with Server([cut, raw]) as server, Client(server.grpc_url) as client:
        yield client


def test_the_tensor_model_keeps_the_free_sizes_and_photos_still_work(client):
    metadata = client.get_model_metadata("cut_tensor")

    assert [(each.name, each.shape) for each in (*metadata.inputs, *metadata.outputs)] == [
        ("pixels", [-1, 3, -1, -1]),
        ("dets", [-1, LIMIT, 5]),
        ("masks", [-1, 7, -1, -1]),
        ("revision", [-1, 1]),
    ]
    assert client.ask("cut", as_request(encode(photo("coffee"))))["num_detections"] > 0


@pytest.mark.parametrize("size", [(32, 48), (16, 24), (80, 40)])
def test_the_tensor_model_answers_as_the_graph_does_at_any_size(client, size):
    pixels = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))

    cut, raw = (client.ask(f"{name}_tensor", {"pixels": pixels.numpy()}) for name in ("cut", "raw"))

    for name, expected in zip(["dets", "masks"], CUT(pixels), strict=True):
        np.testing.assert_allclose(cut[name], expected, atol=1e-3)
    np.testing.assert_allclose(raw["detection_boxes"], boxsieve.efficient_nms(*RAW(pixels)).detection_boxes, atol=1e-3)


def test_each_plan_covers_the_size_range(folder, tmp_path):
    sizes = [*AS_YOLO, "--size", "32x48", "--size-range", "16", "64x96"]

    export(folder / "cut.onnx", tmp_path / "models", *FOR_TENSORRT, "--fp16", *sizes)

    words = (tmp_path / "models" / "build_plans.sh").read_text().split()
    assert [word for word in words if "Shapes=" in word] == [
        "--minShapes=images:1x3x16x16",
        "--optShapes=images:8x3x32x48",
        "--maxShapes=images:8x3x64x96",
        "--minShapes=detection_boxes:1x10x4,detection_scores:1x10,carried_0:1x7x2x2",
        "--optShapes=detection_boxes:8x10x4,detection_scores:8x10,carried_0:8x7x4x6",
        "--maxShapes=detection_boxes:8x10x4,detection_scores:8x10,carried_0:8x7x8x12",
    ]


def test_a_plan_without_a_range_takes_one_size_and_export_says_so(folder, tmp_path, capsys):
    configs = read_configs(export(folder / "cut.onnx", tmp_path / "models", *FOR_TENSORRT, *AS_YOLO, "--size", "32x48"))

    assert configs["cut_tensor"].input[0].dims == [3, 32, 48]
    assert "give --size-range" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fix_size", "cause"),
    [
        (lambda boxes: boxes + torch.ones(24, 4), "cannot run it on 'images' float [2, 3, 64, 96]"),
        (lambda boxes: boxes.reshape(-1, 24, 4), "its shape is [8, 24, 4]"),
    ],
)
def test_a_size_that_only_looks_dynamic_is_fixed(fix_size, cause, tmp_path, capsys):
    model = AnySize(lambda boxes, scores, _: (fix_size(boxes), scores))
    path, flags = (
        save_any_size(model, tmp_path / "one.onnx", ["b", "s"]),
        [*AS_YOLO, "--size", "32x48", "--box-format", "xyxy"],
    )

    assert read_configs(export(path, tmp_path / "models", *flags))["one_tensor"].input[0].dims == [3, 32, 48]
    assert "takes only this one" in capsys.readouterr().err
    flags += [*FOR_TENSORRT, "--size-range", "32x48", "64x96"]
    assert run("export", path, "--out", tmp_path / "models", *flags) == 1
    assert cause in capsys.readouterr().err
