"""A trained YOLOX through Triton, against its own recipe and COCO's labels."""

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms, box_convert

from boxsieve.launcher.server import Server
from tests.detectors.repositories import ROOT, export
from tests.detectors.samples import as_request, assert_same_detections, detections_of
from tests.serving.live import Client

SHARED = ROOT.parent / "shared"
YOLOX, COCO_SAMPLE, SIZE = SHARED / "models" / "yolox_nano.onnx", SHARED / "coco_sample", 416

pytestmark = pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolox")
    repositories = [
        export(YOLOX, folder / name, "--layout", "yolox", "--name", name, *flags)
        for name, flags in {"ensemble": [], "fused": ["--fuse"]}.items()
    ]
    with Server(repositories, models=["ensemble", "fused"]) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize("model", ["ensemble", "fused"])
def test_average_precision_on_the_coco_sample(model, client):
    truth, results = COCO(COCO_SAMPLE / "instances.json"), []
    categories = sorted(truth.getCatIds())
    for image in truth.dataset["images"]:
        answer = client.ask(model, as_request((COCO_SAMPLE / image["file_name"]).read_bytes()))
        results += [
            {"image_id": image["id"], "category_id": categories[label], "score": score, "bbox": [x, y, u - x, v - y]}
            for (x, y, u, v), score, label in zip(*(each.tolist() for each in detections_of(answer)), strict=True)
        ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] >= 0.34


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

        # Its recipe divides by the ratio, and not by that of the truncated size: up to a pixel of the canvas.
        one_pixel = max(pixels.shape) / SIZE
        assert_same_detections(detections_of(answer), by_its_own_recipe(session, pixels), box_tolerance=one_pixel)
