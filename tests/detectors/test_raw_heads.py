"""Detectors without NMS, through export and a live Triton."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_convert

from boxsieve.launcher.server import Server
from tests.detectors.repositories import export
from tests.detectors.samples import (
    as_request,
    assert_same_detections,
    channels_first,
    detections_of,
    encode,
    photo,
    scaled,
)
from tests.detectors.tiny_detectors import CLASSES, HEIGHT, WIDTH, TinyHead, corners, save, yolo_columns, yolo_rows
from tests.serving.live import Client

PHOTO = photo("coffee", 2 * WIDTH, 2 * HEIGHT)
TALL_PHOTO = photo("astronaut", 100, 200)
CANVAS_SIZE = torch.tensor([WIDTH, HEIGHT] * 2)


class FromBytes(nn.Module):
    def forward(self, pixels):
        return pixels.permute(0, 3, 1, 2).float() / 255


def with_prototypes(*parts):
    return yolo_columns(*parts), parts[3].transpose(1, 2).reshape(-1, 2, 8, 12)


def as_in_tensorflow(centres, sizes, logits, _):
    return logits.transpose(1, 2), (corners(centres, sizes) / CANVAS_SIZE)[..., [1, 0, 3, 2]]


SEGMENTER = TinyHead(with_prototypes, extras=2)
WITH_OBJECTNESS = TinyHead(yolo_rows, channels=1 + CLASSES)
TWO_OUTPUTS = nn.Sequential(FromBytes(), TinyHead(as_in_tensorflow))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    save(SEGMENTER, folder / "seg.onnx", ["output0", "protos"], metadata={"task": "segment", "names": ["a", "b", "c"]})
    save(WITH_OBJECTNESS, folder / "v5.onnx", batch=1)
    save(TWO_OUTPUTS, folder / "pair.onnx", ["s", "b"], example=torch.zeros(2, HEIGHT, WIDTH, 3, dtype=torch.uint8))
    flags = {
        "seg": "--score-threshold 0.6",
        "v5": "--num-classes 3 --resize pad --pad-value 0 --channel-order bgr --pixel-range 255 "
        "--mean 100 110 120 --std 50 60 70 --iou-threshold 0.3",
        "pair": "--box-format yxyx --box-units normalized --score-format logits --background-class 0 --resize stretch "
        "--channel-order rgb --score-threshold 0.6 --max-detections 200",
    }
    repositories = [export(folder / f"{name}.onnx", folder / name, *words.split()) for name, words in flags.items()]
    with Server(repositories) as server, Client(server.grpc_url) as client:
        yield client


def best_class_nms(boxes, class_scores, score_threshold, iou_threshold):
    boxes, (scores, classes) = box_convert(boxes, "cxcywh", "xyxy"), class_scores.max(1)
    kept = [row for row in batched_nms(boxes, scores, classes, iou_threshold).tolist() if scores[row] > score_threshold]
    assert len(kept) >= 10
    return boxes[kept], scores[kept], classes[kept]


def test_mask_channels_travel_with_their_box_and_never_become_classes(client):
    pixels = torch.from_numpy(channels_first(scaled(PHOTO, WIDTH, HEIGHT)))[None]
    (prediction,), prototypes = SEGMENTER(pixels)
    boxes, scores, classes = best_class_nms(prediction.T[:, :4], prediction.T[:, 4:7], 0.6, 0.7)

    answer = client.ask("seg", as_request(encode(PHOTO)))
    tensor_model_answer = client.ask("seg_tensor", {"pixels": pixels.numpy()})

    assert_same_detections(detections_of(answer), (2 * boxes.clamp(min=0).minimum(CANVAS_SIZE), scores, classes))
    assert_same_detections(detections_of(tensor_model_answer), (boxes, scores, classes))
    rows = answer["detection_indices"][0, : len(scores)]
    np.testing.assert_allclose(answer["detection_extras"][0, : len(scores)], prediction.numpy().T[rows, 7:], atol=1e-4)
    np.testing.assert_allclose(answer["protos"], prototypes, atol=1e-4)


def test_objectness_and_the_input_flags(client):
    canvas = Image.new("RGB", (WIDTH, HEIGHT))
    canvas.paste(scaled(TALL_PHOTO, 32, 64))
    pixels = (np.asarray(canvas)[..., ::-1] - [100, 110, 120]) / [50, 60, 70]
    (rows,) = WITH_OBJECTNESS(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    boxes, scores, classes = best_class_nms(rows[:, :4], rows[:, 4:5] * rows[:, 5:], 0.25, 0.3)

    answer = client.ask("v5", as_request(encode(TALL_PHOTO)))

    assert "detection_extras" not in answer
    assert_same_detections(detections_of(answer), ((boxes.numpy() * 200 / 64).clip(0, [100, 200] * 2), scores, classes))


def test_boxes_and_scores_in_every_other_convention(client):
    (logits,), (fractions,) = TWO_OUTPUTS(torch.from_numpy(np.array(scaled(TALL_PHOTO, WIDTH, HEIGHT)))[None])
    classes, rows = torch.nonzero(logits.sigmoid() >= 0.6).T
    assert 0 in classes
    classes, rows = classes[classes > 0], rows[classes > 0]
    boxes, scores = fractions[rows][:, [1, 0, 3, 2]], logits[classes, rows].sigmoid()
    kept = batched_nms(boxes, scores, classes, 0.5)

    answer = client.ask("pair", as_request(encode(TALL_PHOTO)))

    expected_boxes = boxes[kept].clamp(0, 1) * torch.tensor([100, 200] * 2)
    assert_same_detections(detections_of(answer), (expected_boxes, scores[kept], classes[kept]))
