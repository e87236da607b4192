"""`yolo_nms(rotated=True)`: ProbIoU and Fast NMS."""

import math

import numpy as np
import pytest

import boxsieve
from boxsieve.core.metric import Metric
from boxsieve.cuda.declarations import WAVE
from boxsieve.ops import OPERATORS
from tests.ops.cases import clustered_boxes, disjoint_boxes, random_oriented_call
from tests.ops.reference.geometry import prob_iou
from tests.ops.test_references import check
from tests.ops.test_shortcuts import COUNT, SCENES


def head(boxes):
    """One class, whose scores fall from row to row."""
    boxes = np.float32(boxes)
    return np.float32(np.c_[boxes[:, :4], np.linspace(1, 0.5, len(boxes)), boxes[:, 4]]).T[None]


def kept(run, boxes, threshold):
    found = run(boxsieve.yolo_nms, head(boxes), iou_thres=threshold, max_det=len(boxes), rotated=True)
    return found.detection_indices[0, : found.num_detections[0, 0]].tolist()


@pytest.mark.parametrize(("seed", "rows"), [*((seed, None) for seed in range(30)), (0, 0), (1, 257), (2, 600)])
def test_random_calls_match_the_reference(device, seed, rows):
    check(device, "yolo_nms", random_oriented_call(seed, rows))


@pytest.mark.parametrize("between", [0, 100, 700, WAVE])
def test_a_suppressed_box_still_suppresses(device, between):
    """The last box overlaps only the second, from the same or a later chunk, strip or wave."""
    first, second, last = ([x, -100, 20, 10, 0] for x in (0, 4, 8))
    others = np.c_[disjoint_boxes(between)[:, :2], np.full((between, 3), 5)]
    assert kept(device.run, [first, last], 0.6) == [0, 1]
    assert kept(device.run, [first, second, *others, last], 0.6) == [0, *range(2, 2 + between)]


def test_a_positive_angle_turns_a_box_clockwise(device):
    assert kept(device.run, [[0, 0, 100, 8, math.pi / 4], [10, 10, 100, 8, math.pi / 4]], 0.5) == [0]
    assert kept(device.run, [[0, 0, 100, 8, -math.pi / 4], [10, 10, 100, 8, -math.pi / 4]], 0.5) == [0, 1]


@pytest.mark.parametrize("seed", range(8))
def test_the_overlap_is_right_to_five_places(device, seed):
    pair = np.float32(np.random.default_rng(seed).uniform([0, 0, 8, 8, -4], [12, 12, 40, 40, 4], (2, 5)))
    (overlap,) = prob_iou(pair[0], pair[1:])
    assert (kept(device.run, pair, overlap - 5e-6), kept(device.run, pair, overlap + 5e-6)) == ([0], [0, 1])


@pytest.fixture
def without_skipping(monkeypatch):
    def run(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(Metric, "skip_bound", lambda *_: math.inf)
            patch.setattr(OPERATORS["yolo_nms"], "_plans", {})
            return function(*args, **kwargs)

    return run


@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.45, 0.9])
@pytest.mark.parametrize("scene", [*SCENES, "unit_square", "needles"])
def test_skipping_pairs_changes_no_result(device, without_skipping, scene, threshold):
    rng = np.random.default_rng(int(threshold * 100))
    boxes = clustered_boxes(rng, COUNT, 2) * ([1, 1, 1, 1] if threshold else [6, 6, 1, 1])
    scales = {"unit_square": 1 / 500, "needles": [3, 3, 10, 0.1]}
    boxes = boxes * scales[scene] if scene in scales else SCENES[scene](rng, boxes)
    boxes = np.c_[boxes, rng.choice([0, 0.8, 2], COUNT) + rng.normal(0, 0.003, COUNT)]
    assert kept(device.run, boxes, threshold) == kept(without_skipping, boxes, threshold)


@pytest.mark.parametrize("threshold", [0.001, 0.1, 0.45, 0.7, 0.95])
def test_pairs_as_far_apart_as_the_threshold_allows_are_not_skipped(device, threshold):
    """Two boxes of one size, at a distance just inside and just outside the one at which ProbIoU is the threshold."""
    deviation = 30 / 12**0.5
    limit = deviation * math.sqrt(-8 * math.log(1 - (1 - threshold) ** 2))
    for factor, expected in ((0.995, [0]), (1.005, [0, 1])):
        assert kept(device.run, [[0, 0, 30, 9, 0], [limit * factor, 0, 30, 9, 0]], threshold) == expected
