import argparse
import json

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import detection

from boxsieve.launcher.server import Server
from tests.detectors.repositories import (
    FOR_TENSORRT,
    assert_matches_committed,
    export,
    parameters_of,
    read_configs,
    run,
)
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.seeded_torchvision import as_detections, seeded_rcnn, torchvision_result
from tests.serving.live import Client

# The coarsest grid is 7 x 8, so its strides are 59 and 60. Boxes can be large enough for every pooled level.
HEIGHT, WIDTH = 416, 480
NAMES = ["cat", 'a "quoted" {name}\\', "Käfer", "cup", "rocket"]
ANY = torch.zeros(3, 1024)
RCNN, RETINANET = {"roi_heads.box_predictor.cls_score.weight": ANY}, {"head.classification_head.cls_logits.weight": ANY}


@pytest.fixture(scope="module")
def model():
    return seeded_rcnn(len(NAMES) + 1)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faster_rcnn")
    state = {f"module.{name}": value for name, value in model.state_dict().items()}
    torch.save({"model": state, "args": argparse.Namespace(lr=0.02), "epoch": 3}, folder / "checkpoint.pth")
    (folder / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    flags = [
        "--weights",
        folder / "checkpoint.pth",
        "--class-names",
        folder / "names.txt",
        "--size",
        f"{HEIGHT}x{WIDTH}",
    ]
    with Server([export("faster_rcnn", folder / "models", *flags)]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def torchvision_detections(model, image):
    return as_detections(torchvision_result(model, image, (HEIGHT, WIDTH)))


def test_a_batch_of_different_photos_gives_torchvisions_detections(model, client):
    photos = [photo("coffee"), photo("astronaut", 104, 208)]
    sizes_on_canvas = [(480, 320), (208, 416)]

    answer = client.ask("faster_rcnn", as_request(*map(encode, photos)))

    for row, (image, size) in enumerate(zip(photos, sizes_on_canvas, strict=True)):
        boxes, scores, classes = torchvision_detections(model, scaled(image, *size))
        assert len(scores) >= 24
        assert len(set(classes)) > 1
        expected = boxes * (image.width / size[0]), scores, classes
        assert_same_detections(detections_of(answer, row), expected, box_tolerance=0.05)


def test_the_tensor_model_takes_tensors_and_request_parameters_reach_only_the_last_step(model, client, monkeypatch):
    image = photo("astronaut", WIDTH, HEIGHT)
    canvas = model.transform.normalize(torch.from_numpy(channels_first(image)))[None]
    for name, value in {"score_thresh": 0.3, "nms_thresh": 0.25, "detections_per_img": 30}.items():
        monkeypatch.setattr(model.roi_heads, name, value)

    answer = client.ask(
        "faster_rcnn_tensor",
        {"images": canvas.numpy(), "im_shape": np.float32([[HEIGHT, WIDTH]])},
        {"score_threshold": "0.3", "iou_threshold": "0.25", "max_detections": 30},
    )

    assert_same_detections(detections_of(answer), torchvision_detections(model, image), box_tolerance=0.05)


def test_the_box_head_pools_each_roi_on_torchvisions_level(model, client):
    sides = [3, 111.9, 112, 223.9, 224, 447.9, 448, 470]
    rois = torch.zeros(1, 1000, 4)
    rois[0, : len(sides), 2:] = torch.tensor(sides)[:, None]
    generator = torch.Generator().manual_seed(0)
    features = [torch.randn(1, 256, HEIGHT >> shift, WIDTH >> shift, generator=generator) for shift in range(2, 6)]
    with torch.no_grad():
        heads = model.roi_heads
        pooled = heads.box_roi_pool(dict(zip("0123", features, strict=True)), [rois[0, :8]], [(HEIGHT, WIDTH)])
        expected = heads.box_predictor(heads.box_head(pooled))[0].softmax(-1)

    tensors = {f"features_{level}": each.numpy() for level, each in enumerate(features)}
    tensors |= {"rpn_rois": rois.numpy(), "im_shape": np.float32([[HEIGHT, WIDTH]])}
    scores = client.ask("faster_rcnn_box_head", tensors)["scores"][0]

    np.testing.assert_allclose(scores[:8], expected, atol=1e-4)
    assert not scores[8:].any()  # padding has no size, and torchvision drops such boxes


def test_class_names_come_from_the_server_as_text(server, tmp_path, capsys):
    photo("coffee").save(tmp_path / "coffee.png")

    assert run("detect", tmp_path, "--model", "faster_rcnn", "--url", server.grpc_url, "--json") == 0

    detections = json.loads(capsys.readouterr().out)["detections"]
    assert detections
    assert all(each["label"] == NAMES[each["class_id"] - 1] for each in detections)


def test_the_committed_configs_are_what_export_writes(tmp_path, monkeypatch):
    state = seeded_rcnn(91).state_dict()
    monkeypatch.setattr(detection.FasterRCNN_ResNet50_FPN_Weights, "get_state_dict", lambda *_, **__: state)

    assert_matches_committed(export("faster_rcnn", tmp_path / "models", *FOR_TENSORRT, "--fp16"), "faster_rcnn")


def test_a_checkpoint_of_the_second_version_needs_no_flag(tmp_path):
    torch.save(seeded_rcnn(3, detection.fasterrcnn_resnet50_fpn_v2).state_dict(), tmp_path / "v2.pth")

    configs = read_configs(export("faster_rcnn", tmp_path / "models", "--weights", tmp_path / "v2.pth", "--size", 64))

    assert list(configs["faster_rcnn_box_head"].output[0].dims) == [1000, 3]
    assert "class_names" not in parameters_of(configs["faster_rcnn"])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (nn.Linear(1, 1), "is not a checkpoint of plain tensors"),
        ({"model": {"weight": torch.zeros(1)}}, "holds no roi_heads.box_predictor.cls_score.weight"),
        (RCNN, "does not fit torchvision's"),
        (RETINANET, "holds a retinanet, not a faster_rcnn: name retinanet"),
        (RETINANET | {"head.regression_head.bbox_ctrness.weight": ANY}, "holds torchvision's FCOS"),
        (RCNN | {"roi_heads.mask_predictor.mask_fcn_logits.weight": ANY}, "holds a mask_rcnn"),
        (RCNN | {"roi_heads.keypoint_predictor.kps_score_lowres.weight": ANY}, "holds a keypoint_rcnn"),
    ],
)
def test_another_checkpoint_is_refused(saved, cause, tmp_path, capsys):
    torch.save(saved, tmp_path / "other.pth")

    assert run("export", "faster_rcnn", "--weights", tmp_path / "other.pth", "--out", tmp_path / "models") == 1

    assert f"other.pth {cause}" in capsys.readouterr().err


def test_a_wrong_number_of_class_names_is_refused(model, tmp_path, capsys):
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    (tmp_path / "names.txt").write_text("background\na\nb\nc\nd\n")
    flags = ["--weights", tmp_path / "weights.pth", "--class-names", tmp_path / "names.txt"]

    assert run("export", "faster_rcnn", "--out", tmp_path / "models", *flags) == 1

    assert "lists 5 names, from 'background' to 'd', but the model has 6 classes" in capsys.readouterr().err
