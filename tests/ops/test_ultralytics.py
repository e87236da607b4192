"""`yolo_nms` against the `ultralytics` package's `non_max_suppression`."""

import numpy as np
import pytest
import torch
import torchvision  # noqa: F401  Ultralytics uses its NMS only if it is already imported

import boxsieve
from tests.ops.cases import clustered_boxes

CLASSES = 4


@pytest.fixture(scope="module")
def peer(ultralytics):
    return ultralytics.utils.nms.non_max_suppression


def _prediction(seed, rows, extras, rotated):
    """Scores are distinct, since Ultralytics leaves ties unordered."""
    rng = np.random.default_rng(seed)
    boxes = np.stack([clustered_boxes(rng, rows, 8) for _ in range(2)])
    scores = rng.permutation(np.linspace(0, 1, 2 * rows * CLASSES) ** 3).reshape(2, rows, CLASSES)
    rest = rng.uniform(-np.pi / 4, 3 * np.pi / 4, (2, rows, extras + rotated))
    return np.ascontiguousarray(np.concatenate([boxes, scores, rest], 2, dtype=np.float32).transpose(0, 2, 1))


def _compare(device, peer, prediction, **options):
    found = device.run(boxsieve.yolo_nms, prediction, nc=CLASSES, **options)
    images, indices = peer(torch.tensor(prediction), nc=CLASSES, return_idxs=True, max_time_img=1e3, **options)
    for image, (rows, sources) in enumerate(zip(images, indices, strict=True)):
        assert 0 < found.num_detections[image, 0] == len(rows) < prediction.shape[2] * CLASSES
        boxes, scores, classes, kept, extras = (each[image, : len(rows)] for each in found[1:])
        np.testing.assert_array_equal(kept, sources)
        np.testing.assert_array_equal(np.c_[boxes[:, :4], scores, classes, extras, boxes[:, 4:]], rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"iou_thres": 0.7, "conf_thres": 0.001},
        {"iou_thres": 0.1, "max_det": 1000},
        {"agnostic": True},
        {"multi_label": True, "max_det": 2000},
        {"multi_label": True, "agnostic": True, "iou_thres": 0.6},
        {"classes": [1, 3], "max_det": 20},
    ],
    ids=str,
)
@pytest.mark.parametrize(("seed", "extras"), [(0, 0), (1, 3)])
@pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])
def test_the_same_detections_in_the_same_order(device, peer, rotated, seed, extras, options):
    _compare(device, peer, _prediction(seed, 700, extras, rotated), rotated=rotated, **options)


@pytest.mark.parametrize("scale", [1 / 100, 1 / 600, 0.0])
def test_oriented_boxes_so_small_that_the_epsilons_decide(device, peer, scale):
    prediction = _prediction(2, 300, 0, True)
    prediction[:, :2] *= scale or 1
    prediction[:, 2:4] *= scale
    _compare(device, peer, prediction, rotated=True, agnostic=True)
