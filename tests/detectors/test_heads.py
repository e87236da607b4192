"""Heads as users bring them, and the flags that choose among their boxes: each graph's right answer."""

import numpy as np
import onnx
import pytest
from PIL import Image

from boxsieve.launcher.server import Server
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.heads import (
    ALL,
    KEPT_AT_045,
    OBJECTS,
    PIXELS,
    SIZE,
    THRESHOLDS,
    Case,
    candidates,
    centred,
    graph,
    yolo,
)
from tests.detectors.repositories import FOR_TENSORRT, export, run
from tests.detectors.samples import as_request, detections_of, encode
from tests.serving.live import Client

PHOTO = as_request(encode(Image.new("RGB", (SIZE, SIZE), "grey")))
SERVED = [name for name, make in heads.CASES.items() if not make().may_refuse]


def exported(case, folder, *flags):
    folder.mkdir(exist_ok=True)
    onnx.save(case.model, folder / "head.onnx")
    return export(folder / "head.onnx", folder / "models", *case.flags.split(), *flags)


def assert_rows(answer, expected):
    np.testing.assert_allclose(np.column_stack(detections_of(answer)), expected, atol=1e-4)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    repositories = [exported(heads.CASES[name](), folder / name, "--name", name, "--fuse") for name in SERVED]
    with Server(repositories, models=SERVED) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize("name", SERVED)
def test_each_graph_gives_its_answer_through_triton(name, client):
    assert_rows(client.ask(name, PHOTO), heads.CASES[name]().expected)


def test_landmarks_before_the_class_are_refused(tmp_path, capsys):
    case = heads.landmarks_before_class()
    onnx.save(case.model, tmp_path / "face.onnx")

    assert run("export", tmp_path / "face.onnx", "--out", tmp_path / "models", *case.flags.split()) == 1

    assert "--head FILE.py" in capsys.readouterr().err


def outputs_in(layout, objects):
    """Return a graph of this layout that holds the objects, and its flags. Objects with one box share a row."""
    corners, scores = candidates(objects=objects[:0])
    for box, score, class_id in zip(objects[:, :4], objects[:, 4], objects[:, 5].astype(int), strict=True):
        row = (objects[:, :4] == box).all(1).argmax()
        corners[row], scores[row, class_id] = box, score
    ones = np.ones((len(corners), 1))
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(SIZE // s) for x in range(SIZE // s)])
    in_cells = centred(corners) / cells[:, 2:]
    raw = np.hstack([in_cells[:, :2] - cells[:, :2], np.log(in_cells[:, 2:])])
    outputs, flags = {
        "yolo": ({"a": np.hstack([centred(corners), scores]).T}, "--num-classes 3"),
        "objectness": (
            {"a": np.hstack([centred(corners), ones, scores]).T},
            "--num-classes 3 --layout yolo-objectness",
        ),
        "yolox": ({"a": np.hstack([raw, ones, scores])}, "--layout yolox"),
        "rows": ({"a": np.column_stack([corners, scores.max(1), scores.argmax(1)])}, "--layout rows"),
        "pair": ({"b": corners, "s": scores}, "--box-format xyxy"),
        "logits": ({"b": corners, "s": np.log(scores / (1 - scores))}, "--box-format xyxy --score-format logits"),
    }[layout]
    return graph(outputs), f"{flags} {PIXELS}"


MIXED = OBJECTS.copy()
MIXED[1, 5] = 1  # it overlaps the first, but has another class
TWO_LABELS = np.float32([[40, 40, 140, 140, 0.6, 0], [40, 40, 140, 140, 0.3, 2]])
CHOICES = {
    "no NMS": (OBJECTS, "--no-nms --score-threshold 0.25", ALL),
    "no NMS, limited": (OBJECTS, "--no-nms --score-threshold 0.25 --max-detections 2", ALL[:2]),
    "by class": (MIXED, THRESHOLDS, MIXED[[0, 1, 2, 4]]),
    "agnostic": (MIXED, f"--agnostic {THRESHOLDS}", KEPT_AT_045),
    "chosen classes": (MIXED, f"--agnostic --classes 2 1 {THRESHOLDS}", MIXED[[1, 2, 4]]),
}


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("layout", ["yolo", "objectness", "yolox", "rows", "pair", "logits"])
def test_every_layout_takes_the_flags_that_choose_boxes(layout, choice, tmp_path):
    model, flags = outputs_in(layout, CHOICES[choice][0])
    case = Case(model, f"{flags} {CHOICES[choice][1]}", CHOICES[choice][2])

    assert_rows(EmulatedServer(exported(case, tmp_path)).ask("head", PHOTO), case.expected)


@pytest.mark.parametrize("size", [(43, 100), (100, 43), (107, 100)])
def test_yolox_truncates_a_photos_size_also_on_an_oblong_canvas(size, tmp_path):
    rows = sum(64 * 128 // stride**2 for stride in (8, 16, 32))
    model = graph({"a": np.random.default_rng(0).random((rows, 8), np.float32)})
    for axis, side in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], (64, 128), strict=True):
        axis.dim_value = side
    server = EmulatedServer(exported(Case(model, "--layout yolox --trust-layout", ALL), tmp_path))

    answer = server.ask("head_preprocess", as_request(encode(Image.new("RGB", size))))

    ratio = min(128 / size[0], 64 / size[1])
    assert answer["im_shape"].tolist() == [[int(size[1] * ratio), int(size[0] * ratio)]]


@pytest.mark.parametrize("layout", ["yolo", "rows", "pair"])
def test_no_request_brings_nms_back_on_a_gpu(layout, tmp_path, gpu):
    model, flags = outputs_in(layout, OBJECTS)
    server = EmulatedServer(exported(Case(model, f"{flags} --no-nms", ALL), tmp_path, "--fuse", *FOR_TENSORRT))

    assert_rows(server.ask("head", PHOTO, {"iou_threshold": 0.1, "score_threshold": 0.55}), ALL[:4])


@pytest.mark.parametrize("layout", ["yolo", "yolox"])
@pytest.mark.parametrize(("flag", "count"), [("", 1), ("--multi-label", 2)])
def test_a_box_has_one_class_unless_multi_label(layout, flag, count, tmp_path):
    model, flags = outputs_in(layout, TWO_LABELS)
    case = Case(model, f"{flags} {flag} {THRESHOLDS}", TWO_LABELS[:count])

    assert_rows(EmulatedServer(exported(case, tmp_path)).ask("head", PHOTO), case.expected)


@pytest.mark.parametrize(("flag", "count"), [("--no-nms", 1), ("--no-nms --multi-label", 2), ("", 2)])
def test_a_softmax_without_nms_gives_a_box_its_best_class_as_detr_does(flag, count, tmp_path):
    model = graph({"b": np.float32([[40, 40, 140, 140]]), "s": np.log([[0.3, 0.2, 0.5]])})
    flags = f"{PIXELS} --box-format xyxy --score-format softmax --background-class 2 --score-threshold 0 {flag}"
    case = Case(model, flags, np.float32([[40, 40, 140, 140, 0.3, 0], [40, 40, 140, 140, 0.2, 1]])[:count])

    assert_rows(EmulatedServer(exported(case, tmp_path)).ask("head", PHOTO), case.expected)


@pytest.mark.parametrize("box_format", ["yxyx", "cxcywh"])
def test_rows_of_other_boxes_with_padding_in_an_old_opset(box_format, tmp_path):
    boxes = centred(OBJECTS[:, :4]) if box_format == "cxcywh" else OBJECTS[:, [1, 0, 3, 2]]
    rows = np.vstack([np.hstack([boxes / SIZE, OBJECTS[:, 4:]]), [[0, 0, 1, 1, 1, -1]]])
    model = graph({"rows": rows})
    model.opset_import[0].version = 10
    case = Case(model, f"{PIXELS} --layout rows --box-format {box_format} --box-units normalized", KEPT_AT_045)

    assert_rows(EmulatedServer(exported(case, tmp_path)).ask("head", PHOTO), case.expected)


def test_an_unused_head_is_not_computed(tmp_path):
    case = Case(graph({"auxiliary": yolo(), "main": yolo()}), "--use-output main --num-classes 3", KEPT_AT_045)

    network = onnx.load(exported(case, tmp_path) / "head_network" / "1" / "model.onnx")

    assert [each.name for each in network.graph.initializer if "_values" in each.name] == ["model/main_values"]
