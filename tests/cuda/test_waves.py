"""The wide route finds a box's suppressors in earlier waves, and tests few other pairs on the way."""

import numpy as np
import pytest

import boxsieve
from boxsieve.cuda.declarations import STRIP, WAVE
from tests import emulator
from tests.cuda.comparison import assert_matches_cpu
from tests.cuda.workload_calls import crowd

LATER = 3000
FEW = 100  # of the thousands that earlier waves keep


def scattered(count, smallest, largest, *, side=20_000, seed=0):
    """Return centres and sizes [R,4]. Sizes are spread evenly over their orders of magnitude."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(np.log(smallest), np.log(largest), (count, 1))) * rng.uniform(0.7, 1.4, (count, 2))
    return np.c_[rng.uniform(-side, side, (count, 2)), sizes]


def corners(centred):
    return np.float32(np.c_[centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def falling_scores(count):
    return np.linspace(1, 0.5, count, dtype=np.float32)


def with_rivals(centred, threshold):
    """A second wave of boxes that lie within or around those of the first, near the threshold and off centre."""
    rng, rivals = np.random.default_rng(1), centred[:LATER].copy()
    axis, rows = rng.integers(0, 2, LATER), np.arange(LATER)
    growth = (threshold * rng.uniform(0.9, 1.1, LATER)) ** rng.choice([-1, 1], LATER) - 1
    rivals[rows, axis] += rivals[rows, 2 + axis] * growth * rng.choice([-0.5, 0.5], LATER)
    rivals[rows, 2 + axis] *= 1 + growth
    return np.r_[centred, rivals]


def assert_the_second_wave_is_split(kept):
    assert 0.02 * LATER < np.count_nonzero(kept >= WAVE) < 0.98 * LATER


@pytest.mark.parametrize("threshold", [0.02, 0.5, 0.95])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e10], ids=["below the smallest cell", "pixels", "above the largest"])
def test_boxes_of_every_size(cuda, threshold, scale):
    boxes = corners(with_rivals(scattered(WAVE, 1, 500), threshold) * scale)
    kept = assert_matches_cpu(cuda, boxsieve.nms, boxes, falling_scores(len(boxes)), threshold)
    assert_the_second_wave_is_split(kept)


def test_boxes_that_rounding_widens_or_empties(cuda):
    boxes = corners(with_rivals(scattered(WAVE, 0.5, 20, side=1000), 0.5) + np.array([2**22, 2**22, 0, 0]))
    assert_the_second_wave_is_split(assert_matches_cpu(cuda, boxsieve.nms, boxes, falling_scores(len(boxes)), 0.5))


@pytest.mark.parametrize("largest", [40, 1000], ids=["looked up", "some scanned"])
def test_other_metrics_search_every_size(cuda, largest):
    rng, first = np.random.default_rng(2), scattered(WAVE, 5, largest)
    centred = np.r_[first, scattered(LATER, 5, largest, seed=3)]
    centred[WAVE:, :2] = first[:LATER, :2] + rng.normal(0, 5, (LATER, 2))
    scores, turned = falling_scores(len(centred)), np.float32(np.c_[centred, rng.uniform(-2, 2, len(centred))])
    assert_the_second_wave_is_split(assert_matches_cpu(cuda, boxsieve.nms, corners(centred), scores, 0.6, metric="ios"))
    kept = assert_matches_cpu(cuda, boxsieve.nms_rotated, turned, scores, 0.1, unit="radians", clockwise=True)
    assert_the_second_wave_is_split(kept)
    prediction = np.float32(np.c_[centred, scores, turned[:, 4]]).T[None]
    found = assert_matches_cpu(cuda, boxsieve.yolo_nms, prediction, rotated=True, max_det=len(scores))
    assert_the_second_wave_is_split(found.detection_indices)


def later_pair_tests(device, boxes, scores, *labels):
    """Return the tests per box that the last wave made against earlier waves. All waves are full."""
    device.reset_counts()
    (boxsieve.batched_nms if labels else boxsieve.nms)(*map(emulator.upload, (boxes, scores, *labels)), 0.5)
    first, *_, last = [launch.pair_tests for launch in device.launches if launch.kernel == "wide_link_plain"]
    assert WAVE / 2 <= first / WAVE <= (WAVE + STRIP) / 2
    return (last - first) / WAVE


def test_a_box_is_tested_against_few_boxes_of_earlier_waves(emulated):
    assert 0 < later_pair_tests(emulated, *crowd(4 * WAVE)) < FEW
    mixed = scattered(3 * WAVE, 1, 1000)
    assert 0 < later_pair_tests(emulated, corners(mixed), falling_scores(len(mixed))) < FEW
    mixed[::2, :2] += 1e6
    assert 0 < later_pair_tests(emulated, corners(mixed), falling_scores(len(mixed))) < FEW
    alike, labels = np.float32([[0, 0, 9, 9]] * 2 * WAVE), np.arange(2 * WAVE)
    assert 0 < later_pair_tests(emulated, alike, falling_scores(len(alike)), labels) < FEW


def test_only_the_boxes_that_a_lookup_cannot_answer_are_tested_against_all(emulated):
    boxes = corners(scattered(2 * WAVE, 10, 20))
    boxes[-1000:, 2] = boxes[-1000:, 0]  # with no area, they have no bounded reach
    scanned = 1000  # times the first wave's boxes, over the second's
    assert scanned * 0.9 < later_pair_tests(emulated, boxes, falling_scores(len(boxes))) < scanned + FEW
