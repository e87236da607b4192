"""Files in the shapes that other exporters write: each is served rightly, or refused with the way out."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, parser
from PIL import Image

from boxsieve.torch import efficient_nms
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, export, run
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, AnySize, TinyHead, save_any_size, yolo_columns
from tests.detectors.toolkit_graphs import PIXELS, rt_detr, save_with_inputs

PHOTOS = [photo("coffee", 288, 128), photo("astronaut", 100, 200)]
STRETCHED = (*AS_YOLO, "--resize", "stretch", "--filter", "pillow")
NAMES = ["labels", "boxes", "scores"]
BLANK = as_request(encode(Image.new("RGB", (heads.SIZE, heads.SIZE))))


def by_the_post_processor(image):
    pixels = torch.from_numpy(channels_first(image.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)))
    (labels,), (boxes,), (scores,) = rt_detr(pixels[None], torch.tensor([image.size]))
    return boxes.numpy(), scores, labels


def assert_serves_both_photos(repository, clips):
    answer = EmulatedServer(repository).ask("m", as_request(*map(encode, PHOTOS)))
    for row, image in enumerate(PHOTOS):
        boxes, scores, labels = by_the_post_processor(image)
        expected = boxes.clip(0, image.size * 2) if clips else boxes, scores, labels
        assert_same_detections(detections_of(answer, row), expected)


@pytest.mark.parametrize(("dynamic", "dtype"), [(True, torch.int64), (False, torch.int64), (True, torch.float32)])
def test_d_fine_and_deim_are_traced_with_many_images_and_one_size(dynamic, dtype, tmp_path, capsys):
    inputs = {"images": PIXELS.repeat(4, 1, 1, 1), "orig_target_sizes": torch.tensor([[WIDTH, HEIGHT]], dtype=dtype)}
    path = save_with_inputs(rt_detr, tmp_path / "m.onnx", inputs, NAMES, dynamic=dynamic, opset=16)

    assert run("export", path, "--out", tmp_path / "models") == 1
    assert "Unknown: the geometry (--resize), the channel order" in capsys.readouterr().err
    assert_serves_both_photos(export(path, tmp_path / "models", *AS_YOLO, "--resize", "stretch"), clips=False)


def test_their_copies_without_the_size_are_rows(tmp_path):
    def forward(pixels):
        return [each.float() for each in rt_detr(pixels, torch.tensor([[WIDTH, HEIGHT]]))]

    path = save_with_inputs(forward, tmp_path / "m.onnx", {"images": PIXELS}, NAMES)

    assert_serves_both_photos(export(path, tmp_path / "models", *STRETCHED, "--layout", "rows", "--no-nms"), clips=True)


def as_paddles_detr(im_shape, image, scale_factor):
    labels, boxes, scores = rt_detr(image, (im_shape / scale_factor + 0.5).floor().flip(1))
    rows = torch.cat([labels[..., None].float(), scores[..., None], boxes], 2)
    return rows.reshape(-1, 6), torch.full_like(labels[:, 0], 20).int()


def test_paddles_rows_of_a_whole_batch_go_to_their_photos(tmp_path):
    inputs = {"im_shape": torch.tensor([[64.0, 96]]), "image": PIXELS, "scale_factor": torch.ones(1, 2)}
    path = save_with_inputs(as_paddles_detr, tmp_path / "m.onnx", inputs, ["fetch_name_0", "fetch_name_1"])

    assert_serves_both_photos(export(path, tmp_path / "models", *STRETCHED), clips=True)


def test_an_mmdeploy_export_runs_each_photo_at_its_own_size_with_no_flags(tmp_path):
    network = AnySize(lambda boxes, scores, _: efficient_nms(boxes, scores, score_threshold=0.6, keep_top_k=20))
    transforms = [
        {"type": "Resize", "keep_ratio": True, "size": [144, 64]},
        {"type": "Normalize", "mean": [0, 0, 0], "std": [255, 255, 255], "to_rgb": True},
        {"type": "Pad", "size_divisor": 32},
    ]
    (tmp_path / "pipeline.json").write_text(json.dumps({"pipeline": {"tasks": [{"transforms": transforms}]}}))
    server = EmulatedServer(
        export(save_any_size(network, tmp_path / "m.onnx", ["dets", "labels"]), tmp_path / "models")
    )

    for image, (width, height) in zip(PHOTOS, [(144, 64), (64, 128)], strict=True):
        pixels = torch.nn.functional.pad(torch.tensor(channels_first(scaled(image, width, height))), (0, -width % 32))
        (dets,), (labels,) = network(pixels[None])
        found = dets[dets[:, 4] > 0].numpy()
        expected = (found[:, :4] * image.width / width).clip(0, image.size * 2), found[:, 4], labels[: len(found)]
        assert_same_detections(detections_of(server.ask("m", as_request(encode(image)))), expected)


def test_opset_9_with_a_fixed_batch(tmp_path):
    head = TinyHead(yolo_columns)
    answers = []
    for opset in (9, 17):
        two = {"pixels": PIXELS.repeat(2, 1, 1, 1)}
        path = save_with_inputs(head, tmp_path / "m.onnx", two, dynamic=False, opset=opset)
        server = EmulatedServer(export(path, tmp_path / str(opset), "--num-classes", 3))
        answers.append(detections_of(server.ask("m", as_request(encode(PHOTOS[0])))))

    assert_same_detections(*answers)


def with_nms_node(centre_coding, producer=""):
    corners, scores = heads.candidates()
    model = heads.graph({"boxes": corners, "scores": scores.T})
    for name, value in {"most": np.int64([9]), "iou": np.float32([0.45]), "least": np.float32([0.25])}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    inputs = ["boxes", "scores", "most", "iou", "least"]
    model.graph.node.append(helper.make_node("NonMaxSuppression", inputs, ["kept"], center_point_box=centre_coding))
    model.graph.output.append(onnx.ValueInfoProto(name="kept"))
    model.producer_name = producer
    return model


def test_a_flag_overrules_the_box_coding_of_onnxs_node(tmp_path):
    onnx.save(with_nms_node(centre_coding=1), tmp_path / "m.onnx")

    server = EmulatedServer(export(tmp_path / "m.onnx", tmp_path / "models", *AS_YOLO, "--box-format", "xyxy"))

    np.testing.assert_allclose(np.column_stack(detections_of(server.ask("m", BLANK))), heads.KEPT_AT_045, atol=1e-4)


@pytest.mark.parametrize(
    ("metadata", "flags"),
    [({"stride": "32", "names": "['cat']"}, []), ({}, ["--layout", "yolo-objectness", "--preprocess", "yolox"])],
    ids=["YOLOv5", "YOLOX"],
)
def test_frameworks_that_multiply_a_lone_class_still_do(metadata, flags, tmp_path):
    helper.set_model_props(model := heads.one_class_objectness().model, metadata)
    onnx.save(model, tmp_path / "m.onnx")

    server = EmulatedServer(export(tmp_path / "m.onnx", tmp_path / "models", "--num-classes", 1, *flags))

    assert server.ask("m", BLANK)["detection_scores"][0, 0] == pytest.approx(0.45)


IN_A_BRANCH = """<ir_version: 8, opset_import: ["": 17]>
    rcnn (float[3,H,W] images) => (int64[K,3] kept) {
        is_empty = Constant<value=bool{0}>()
        kept = If(is_empty) <
            then_branch = none () => (int64[K,3] nothing) { nothing = Constant<value=int64[1,3]{0,0,0}>() },
            else_branch = some () => (int64[K,3] picked) { picked = NonMaxSuppression(images, images) }
        >
    }"""
SCORES, BINS = heads.candidates()[1], np.random.default_rng(0).normal(size=(heads.ROWS, 32))
REFUSED = {
    "NMS inside an If": (parser.parse_model(IN_A_BRANCH), "", "boxsieve export faster_rcnn --weights"),
    "NanoDet-Plus": (heads.graph({"output": np.hstack([SCORES, BINS])}), "--num-classes 3", "as --head FILE.py"),
    "NanoDet": (heads.graph({"cls": SCORES, "dis": BINS}), "--num-classes 3", "as --head FILE.py"),
    "y may be first": (with_nms_node(0, "tf2onnx"), "--preprocess yolo", "--box-format yxyx or xyxy"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_way_out(case, tmp_path, capsys):
    model, flags, remedy = REFUSED[case]
    onnx.save(model, tmp_path / "m.onnx")

    assert run("export", tmp_path / "m.onnx", "--out", tmp_path / "models", *flags.split()) == 1
    assert remedy in capsys.readouterr().err.split("Its outputs:")[0]


@pytest.mark.parametrize(
    ("key", "command", "commands"),
    [
        ("ultralytics.nn.tasks", "yolo export model='my best.pt' format=onnx", 1),
        ("roi_heads.mask_predictor.weight", "boxsieve export mask_rcnn --weights 'my best.pt'", 1),
        ("unknown", "yolo export model='my best.pt' format=onnx", 7),
    ],
)
def test_a_checkpoint_gets_the_command_that_exports_it(key, command, commands, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save({key: torch.zeros(1)}, "my best.pt")

    assert run("export", "my best.pt", "--out", "models") == 1

    message = capsys.readouterr().err
    assert command in message
    assert message.count("'my best.pt'") == commands
