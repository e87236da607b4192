"""Export's trial run: what it shows, what stops it, and what must not."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.detectors import heads
from tests.detectors.pyramid_heads import SIZE, Pyramid, best_class_rows, decoded, undecoded
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, ROOT, export, run
from tests.detectors.samples import photo
from tests.detectors.tiny_detectors import add_plugin_node, save

MODELS = ROOT.parent / "shared" / "models"
UNITS = SIZE.repeat(2)
XYXY, YOLO = "--box-format xyxy", "--num-classes 3"


def pair(boxes=Pyramid.corners, scores=torch.sigmoid):
    return lambda head, raw: (boxes(head, raw), scores(raw[..., 5:]))


def with_background(logits):
    """As a softmax's logits are: sure of the last class, and only relative to each other."""
    return torch.cat([4 * logits, torch.full_like(logits[..., :1], 6)], 2)


def with_sigmoid_background(logits):
    objects = 8 * logits - 6
    return torch.cat([-objects.amax(2, keepdim=True), objects], 2)


def sorted_rows(head, raw):
    rows = best_class_rows(head, raw)
    return rows.gather(1, rows[..., 4:5].topk(126, 1).indices.expand(-1, -1, 6))


def exporting(finish, flags, folder, **settings):
    model = Pyramid(finish, **settings)
    outputs = "bs" if isinstance(model(torch.zeros(1, 3, 64, 96)), tuple) else "a"
    path = save(model, folder / "own.onnx", outputs)
    return run("export", path, "--out", folder / "models", *AS_YOLO, *flags.split())


CONTRADICTED = {
    "offsets as boxes": (undecoded, f"{YOLO} --box-units pixels", "negative width", "--layout yolox"),
    "centres as corners": (pair(Pyramid.centred), XYXY, "negative width", "--box-format cxcywh"),
    "corners as centres": (pair(), "--box-format cxcywh", "grow with their distance", XYXY),
    "cells as pixels": (pair(lambda h, raw: h.corners(raw) / h.strides), XYXY, "crowd into", "--head"),
    "fractions as pixels": (
        pair(lambda head, raw: head.corners(raw) / UNITS),
        f"{XYXY} --box-units pixels",
        "crowd into",
        "--box-units normalized",
    ),
    "pixels as fractions": (pair(), f"{XYXY} --box-units normalized", "far outside", "--box-units pixels"),
    "offsets as fractions": (lambda _, raw: raw.sigmoid(), f"{YOLO} --box-units normalized", "ignore", "--head"),
    "y first": (pair(lambda h, raw: h.corners(raw)[..., [1, 0, 3, 2]]), XYXY, "swapped", "--box-format yxyx"),
    "not finite": (pair(lambda h, raw: h.corners(raw) / 0), XYXY, "none of its boxes is finite", "--pixel-range"),
    "logits as probabilities": (
        pair(scores=lambda x: x),
        f"{XYXY} --score-format probabilities",
        "no probabilities",
        "--score-format logits",
    ),
    "rows of logits": (
        lambda *x: best_class_rows(*x) * torch.tensor([1, 1, 1, 1, 9, 1]),
        "--layout rows",
        "no prob",
        "--head",
    ),
    "a second sigmoid": (
        pair(scores=lambda x: (8 * x).sigmoid()),
        f"{XYXY} --score-format logits",
        "probabilities already",
        "leave out --score-format logits",
    ),
    "a sigmoid for a softmax": (
        pair(scores=with_background),
        f"{XYXY} --score-format logits --background-class 3 --boxes-output b",
        "outweighs",
        "--score-format softmax --background-class 3",
    ),
    "a sigmoid for a softmax that is less sure, among many classes": (
        pair(scores=lambda x: with_background(x.repeat(1, 1, 10) / 4 + 0.5)),
        f"{XYXY} --score-format logits",
        "outweighs",
        "--score-format softmax --background-class 30",
    ),
    "a softmax for a sigmoid": (
        pair(scores=lambda x: x - 4.6),
        f"{XYXY} --score-format softmax",
        "every class is unlikely",
        "--score-format logits",
    ),
    "a background among logits": (
        pair(scores=with_background),
        f"{XYXY} --score-format softmax --boxes-output b",
        "sure of class 3",
        "--background-class 3",
    ),
    "the wrong background": (
        pair(scores=lambda x: with_background(x).softmax(2)),
        f"{XYXY} --background-class 0 --boxes-output b",
        "sure of class 3",
        "--background-class 3",
    ),
}
RIGHT = {
    "YOLOX": (undecoded, "--layout yolox --pixel-range 1"),
    "YOLOX with wild offsets": (
        lambda h, raw: undecoded(h, raw * torch.tensor([300, 300, 1, 1, 1, 1, 1, 1])),
        "--layout yolox --pixel-range 1",
    ),
    "decoded": (decoded, YOLO),
    "fractions": (pair(lambda head, raw: head.corners(raw) / UNITS), f"{XYXY} --box-units normalized"),
    "rows": (best_class_rows, "--layout rows"),
    "sorted rows": (sorted_rows, "--layout rows --no-nms"),
    "rows in another order": (lambda *x: decoded(*x)[:, torch.arange(126) * 55 % 126], YOLO),
    "boxes larger than the canvas": (lambda *x: decoded(*x) + torch.tensor([0, 0, 120, 120, 0, 0, 0, 0]), YOLO),
    "untrained queries": (
        lambda _, raw: ((raw[:, :100, :4] / 20).sigmoid(), raw[:, :100, 5:] / 20),
        "--box-format cxcywh --box-units normalized --score-format softmax --background-class 2 --no-nms",
    ),
    "a softmax": (
        pair(scores=with_background),
        f"{XYXY} --score-format softmax --background-class 3 --boxes-output b",
    ),
    "a background with its own sigmoid": (
        pair(scores=with_sigmoid_background),
        f"{XYXY} --score-format logits --background-class 0 --boxes-output b",
    ),
}


@pytest.mark.parametrize("case", CONTRADICTED)
def test_a_contradiction_stops_export_and_names_the_flag(case, tmp_path, capsys):
    finish, flags, finding, flag = CONTRADICTED[case]

    assert exporting(finish, flags, tmp_path) == 1

    message = capsys.readouterr().err.split("boxsieve: on a photo of an astronaut, ")[1]
    assert finding in message
    assert flag in message
    assert [path.name for path in tmp_path.iterdir()] == ["own.onnx"]


@pytest.mark.parametrize("case", RIGHT)
def test_an_untrained_head_that_is_described_rightly_exports(case, tmp_path):
    assert exporting(*RIGHT[case], tmp_path) == 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("detect", "--num-classes 80"),
        ("pose", "--num-classes 80 --extra-channels 51"),
        ("v10", "--layout rows --no-nms"),
        ("free_detect", "--layout rows --no-nms --size 96x128 --sample coffee.png"),
        ("rtdetr", "--layout rows --no-nms --box-format cxcywh --box-units normalized --resize stretch"),
    ],
)
def test_so_does_a_seeded_real_architecture_without_its_metadata(name, flags, ultralytics_file, tmp_path, monkeypatch):
    """YOLO26's distances may be negative, and its seeded ones mostly are, but for the photos that scaled its layers."""
    monkeypatch.chdir(tmp_path)
    photo("coffee").save("coffee.png")
    model = onnx.load(ultralytics_file(name))
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "own.onnx")

    export(tmp_path / "own.onnx", tmp_path / "models", *AS_YOLO, *flags.split())


def test_levels_from_coarse_to_fine_are_a_grid_too(tmp_path):
    assert exporting(decoded, YOLO, tmp_path, strides=(32, 16, 8)) == 0


def test_a_decoded_head_is_not_decoded_again(tmp_path, capsys):
    assert exporting(decoded, "--layout yolox --pixel-range 1", tmp_path) == 1
    assert "decoded already: pass --layout yolo-objectness" in capsys.readouterr().err


def test_finding_nothing_is_no_reason_to_stop(tmp_path, capsys):
    assert exporting(decoded, f"{YOLO} --score-threshold 1", tmp_path) == 0
    assert "It finds nothing in a photo of an astronaut" in capsys.readouterr().err


def test_a_plan_is_tried_on_the_cpu_and_the_user_has_the_last_word(tmp_path, capsys):
    flags = f"--box-format cxcywh --fp16 {' '.join(FOR_TENSORRT)}"

    assert exporting(pair(), flags, tmp_path) == 1
    assert exporting(pair(), f"{flags} --trust-layout", tmp_path) == 0

    assert "Warning: its boxes grow" in capsys.readouterr().err


def test_a_graph_with_its_own_nms_is_tried_too(tmp_path, capsys):
    path = save(Pyramid(pair(lambda head, raw: head.corners(raw).clamp(0, 64) / UNITS)), tmp_path / "own.onnx", "bs")
    add_plugin_node(path, score_threshold=0.5, iou_threshold=0.5, max_output_boxes=10)

    assert run("export", path, "--out", tmp_path / "models", *AS_YOLO, "--box-units", "pixels") == 1
    assert "crowd into the top left corner" in capsys.readouterr().err
    export(path, tmp_path / "models", *AS_YOLO, "--box-units", "normalized")


def test_constant_boxes_are_tested_for_their_sizes_but_not_for_their_places(tmp_path):
    corners, scores = heads.candidates()
    for name, boxes, status in [("crowded", corners / 20, 0), ("negative", corners[:, [2, 3, 0, 1]], 1)]:
        onnx.save(heads.graph({"b": boxes, "s": scores}), tmp_path / f"{name}.onnx")

        assert run("export", tmp_path / f"{name}.onnx", "--out", tmp_path / name, *AS_YOLO, *XYXY.split()) == status


def test_a_softmax_graph_is_refused_with_a_sigmoid(tmp_path, capsys):
    case = heads.softmax_logits()
    onnx.save(case.model, tmp_path / "detr.onnx")

    flags = case.flags.replace("softmax", "logits").split()
    assert run("export", tmp_path / "detr.onnx", "--out", tmp_path / "models", *flags) == 1

    assert "pass --score-format softmax --background-class 3" in capsys.readouterr().err


def test_each_sample_is_reported_and_the_first_is_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(heads.graph({"output0": heads.yolo()}, {"names": "['cat', 'dog', 'bird']"}), "own.onnx")
    Image.new("RGB", (640, 640)).save("large.png")
    Image.new("L", (160, 160)).save("small.jpg")

    export("own.onnx", tmp_path / "models", "--sample", "large.png", "small.jpg", "--draw", "new/trial.png")

    lines = capsys.readouterr().err.splitlines()
    first, second = lines.index("Detections in large.png:"), lines.index("Detections in small.jpg:")
    assert lines[first + 1 : second] == [
        "  cat   0.90  [80, 80, 280, 280]",
        "  bird  0.70  [360, 400, 520, 560]",
        "  dog   0.50  [40, 440, 120, 600]",
        "  drawn in new/trial.png",
    ]
    assert lines[second + 1] == "  cat   0.90  [20, 20, 70, 70]"
    picture = np.asarray(Image.open("new/trial.png"))
    assert picture.shape == (640, 640, 3)
    assert picture[180, 80].any()
    assert not picture[180, 180].any()

    export("own.onnx", tmp_path / "models", "--sample", "small.jpg", "--draw", "new/trial.png")

    assert Image.open("new/trial.png").size == (160, 160)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sample missing.jpg", "--sample: [Errno 2] No such file or directory: 'missing.jpg'"),
        ("--sample notes.jpg", "--sample: notes.jpg: not a photo"),
        ("--draw trial", "--draw: expected the name of a picture"),
        ("--sample photo.jpg --draw ./photo.jpg", "photo.jpg is a sample photo"),
        ("--draw photo.jpg", "photo.jpg exists, and is not a picture of an earlier trial"),
        ("--draw models/trial.jpg", "expected a file outside models"),
    ],
)
def test_a_bad_path_is_refused(flags, cause, yolo_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photo("coffee").save("photo.jpg")
    (tmp_path / "notes.jpg").write_text("notes")

    assert run("export", yolo_file, "--out", "models", *flags.split()) == 1

    assert cause in capsys.readouterr().err


AS_PLAIN_BOXES = {
    "yolox_nano": (
        ["--num-classes 80", "--num-classes 81 --layout yolo"],
        ["", "--box-units normalized"],
        ["", "--resize pad --channel-order bgr --pixel-range 255"],
    ),
    "ultraface_undecoded": (
        [f"--box-format {each}" for each in ("xyxy", "yxyx", "cxcywh")],
        ["", "--box-units normalized"],
        ["", "--background-class 0 --resize stretch --pixel-range 255 --mean 127 127 127 --std 128 128 128"],
    ),
}


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs the trained detectors in ../shared")
@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, " ".join(x)) for name, parts in AS_PLAIN_BOXES.items() for x in itertools.product(*parts)],
)
def test_trained_undecoded_heads_are_refused_as_plain_boxes(name, flags, tmp_path, capsys):
    assert run("export", MODELS / f"{name}.onnx", "--out", tmp_path / "models", *AS_YOLO, *flags.split()) == 1
    assert "They are probably not decoded yet" in capsys.readouterr().err
