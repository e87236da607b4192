"""A trained YOLOX through Triton, against its own recipe and COCO's labels."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from torchvision.ops import batched_nms, box_convert

from boxsieve.launcher.server import Server
from tests.detectors.repositories import ROOT, export
from tests.detectors.samples import as_request, assert_same_detections, detections_of
from tests.evaluation.data_sets import by_pycocotools, evaluate, figures_of, write_files, yolo_files
from tests.serving.live import Client

SHARED = ROOT.parent / "shared"
YOLOX, COCO_SAMPLE, SIZE = SHARED / "models" / "yolox_nano.onnx", SHARED / "coco_sample", 416
LABELS = COCO_SAMPLE / "instances.json"

pytestmark = pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolox")
    repositories = [
        export(YOLOX, folder / name, "--layout", "yolox", "--name", name, *flags)
        for name, flags in {"ensemble": ["--class-names", LABELS], "fused": ["--fuse"]}.items()
    ]
    with Server(repositories, models=["ensemble", "fused"]) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["ensemble"], 0.348),
        (["ensemble", "--score-threshold", 0.01], 0.344),  # its own threshold
        (["fused", "--score-threshold", 0.01, "--class-names", LABELS, "--num-classes", 80], 0.344),
    ],
)
def test_average_precision_on_the_coco_sample(flags, expected, server, tmp_path):
    saved = tmp_path / "results.json"

    report = evaluate(server, COCO_SAMPLE, LABELS, "--save", saved, "--model", *flags)

    assert report["AP"] == pytest.approx(expected, abs=0.002)
    assert figures_of(report) == pytest.approx(by_pycocotools(LABELS, saved))


def test_yolos_form_of_the_labels_gives_the_same_average_precision(server, tmp_path):
    files, names = yolo_files(json.loads(LABELS.read_text()))
    write_files(tmp_path, files | {"data.yaml": f"names: {names}"})

    yolo, coco = (evaluate(server, COCO_SAMPLE, labels, "--model", "ensemble") for labels in (tmp_path, LABELS))

    assert [yolo[key] for key in ("AP", "AP50", "AP75")] == pytest.approx([coco[key] for key in ("AP", "AP50", "AP75")])


def by_its_own_recipe(session, pixels):
    ratio = SIZE / max(pixels.shape[:2])
    height, width = (int(side * ratio) for side in pixels.shape[:2])
    canvas = np.full((SIZE, SIZE, 3), 114, np.float32)
    canvas[:height, :width] = cv2.resize(pixels, (width, height))
    rows = torch.from_numpy(session.run(None, {"images": canvas.transpose(2, 0, 1)[None]})[0][0])
    cells = torch.tensor([(x, y, s) for s in (8, 16, 32) for y in range(SIZE // s) for x in range(SIZE // s)])
    boxes = box_convert(torch.cat([rows[:, :2] + cells[:, :2], rows[:, 2:4].exp()], 1) * cells[:, 2:], "cxcywh", "xyxy")
    scores, classes = (rows[:, 4:5] * rows[:, 5:]).max(1)
    kept = [row for row in batched_nms(boxes, scores, classes, 0.65).tolist() if scores[row] > 0.01][:300]
    return (boxes[kept].numpy() / ratio).clip(0, pixels.shape[1::-1] * 2), scores[kept], classes[kept]


def test_the_detections_are_those_of_its_own_recipe(client):
    session = onnxruntime.InferenceSession(YOLOX)
    for path in sorted(COCO_SAMPLE.glob("*.jpg")):
        pixels = cv2.imread(str(path))

        answer = client.ask("fused", as_request(path.read_bytes()))

        assert_same_detections(detections_of(answer), by_its_own_recipe(session, pixels))
