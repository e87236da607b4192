"""`metric="ios"`: intersection over the smaller box."""

import numpy as np
import pytest

import boxsieve
from tests.ops.cases import disjoint_boxes, random_call
from tests.ops.test_references import check


def kept(device, boxes, threshold):
    scores = -np.arange(len(boxes), dtype=np.float32)
    return device.run(boxsieve.nms, np.float32(boxes), scores, threshold, metric="ios").tolist()


@pytest.mark.parametrize(("seed", "rows"), [*((seed, None) for seed in range(30)), (0, 0), (1, 257), (2, 1025)])
@pytest.mark.parametrize("name", ["nms", "batched_nms"])
def test_random_calls_match_the_reference(device, name, seed, rows):
    check(device, name, random_call(name, seed, rows) | {"metric": "ios"})


@pytest.mark.parametrize(
    ("inside", "threshold", "expected"),
    [
        (5, 0.5, [0, 1]),
        (5, 0.5 - 1e-12, [0]),
        (3, 0.3, [0]),  # as with IoU, float32's 0.3 lies above the float64 threshold
        (10, 1.0, [0, 1]),
        (10, 1.0 - 1e-12, [0]),
        (0, 0.0, [0, 1]),
        (0.01, 0.0, [0]),
        (-50, -0.1, [0]),
    ],
)
def test_only_a_share_above_the_threshold_suppresses(device, inside, threshold, expected):
    pair = [[0, 0, 100, 100], [inside - 10, 0, inside, 10]]
    assert kept(device, pair, threshold) == kept(device, pair[::-1], threshold) == expected


@pytest.mark.parametrize("side", [1e-3, 1.0, 9.0])
def test_a_small_box_in_a_large_one_s_corner_suppresses_and_is_suppressed(device, side):
    """Among enough others for the grid and the wide route, where IoU's bounds would skip each pair."""
    large = disjoint_boxes(700)
    small = np.c_[large[:, 2:] - side, large[:, 2:]]
    assert kept(device, np.r_[large, small], 0.9) == kept(device, np.r_[small, large], 0.9) == list(range(700))


def test_one_box_round_all_others_falls_to_any_or_removes_them_all(device):
    others, whole = disjoint_boxes(700), [[-1e6, -1e6, 1e6, 1e6]]
    assert kept(device, np.r_[others, whole], 0.9) == list(range(700))
    assert kept(device, np.r_[whole, others], 0.9) == [0]


def test_a_box_without_area_neither_suppresses_nor_is_suppressed(device):
    boxes = [[5, 5, 5, 5], [0, 0, 10, 10], [5, 5, 5, 5], [2, 2, 2, 8], [8, 8, 2, 2]]
    assert kept(device, boxes, 0.0) == [0, 1, 2, 3, 4]
