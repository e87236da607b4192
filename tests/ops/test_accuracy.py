"""The engines' own exp, sigmoid, sine, cosine and rotated IoU against float64, read out through operators."""

import numpy as np
import pytest

import boxsieve
from tests.ops.reference.geometry import polygon_iou, polygons


def _ulps(actual, exact):
    return np.abs(actual - exact) / np.spacing(np.abs(exact).astype(np.float32))


def _exp(device, values):
    """A size delta on an anchor of size 2 at the origin puts the far corner at exp(delta)."""
    deltas = np.zeros((1, len(values), 4), np.float32)
    deltas[0, :, 2], deltas[0, :, 3] = values, -200  # no height, so no box suppresses another
    anchors, scores = np.float32([[[0, 0, 2, 2]] * len(values)]), np.ones((1, len(values), 1), np.float32)
    found = device.run(boxsieve.efficient_nms, deltas, scores, anchors, box_coding=1, max_output_boxes=len(values))
    return found.detection_boxes[0, : found.num_detections[0, 0], 2]


def test_exp_is_within_an_ulp_down_to_the_denormals(device):
    values = np.float32(np.r_[np.linspace(-110, 87.9, 1500), np.linspace(-1, 1, 500)])
    assert _ulps(_exp(device, values), np.exp(values.astype(float))).max() <= 1


def test_exp_is_exact_at_zero_and_overflows(device):
    assert _exp(device, [0, -np.inf, 89, 1e30, np.inf, np.nan]).tolist() == [1, 0]


def test_sigmoid_is_within_three_ulps(device):
    logits = np.float32(np.r_[np.inf, 1e30, np.linspace(30, -85, 2000)])
    boxes, options = np.zeros((1, len(logits), 4), np.float32), {"score_threshold": 0.0, "score_activation": True}
    found = device.run(boxsieve.efficient_nms, boxes, logits[None, :, None], max_output_boxes=len(logits), **options)
    assert _ulps(found.detection_scores[0], 1 / (1 + np.exp(-logits.astype(float)))).max() <= 3


def test_the_angle_of_a_sine_and_cosine(device):
    degrees = np.linspace(-179.9, 179.9, 1000)
    boxes = np.c_[np.tile([0, 0, 4, 2], (1000, 1)), np.sin(np.radians(degrees)), np.cos(np.radians(degrees))]
    arrays = np.ones((1, 1000), "f4"), np.float32(boxes).reshape(1, -1), np.arange(1000, dtype="f4")[None]
    found = device.run(boxsieve.padded.retinanet_nms, *arrays, nms_thresh=0.5, detections_per_im=1000, rotated=True)
    np.testing.assert_allclose(found.detection_boxes[0, :, 4], -degrees, rtol=0, atol=3e-5)


def _rotated_ious(device, first, second):
    """Linear soft-NMS multiplies the second box's score by 1 - IoU. Each pair is a class of its own."""
    boxes = np.float32([first, second]).reshape(2, -1)
    options = {"nms": 0.0, "soft_nms_min_score_thres": -1.0, "detections_per_im": 0, "rotated": True}
    scores, flags = np.ones((2, len(first) + 1), "f4"), {"soft_nms_enabled": True, "input_boxes_include_bg_cls": False}
    return 1 - device.run(boxsieve.box_with_nms_limit, scores, boxes, **options, **flags).scores[1::2]


# Each makes the second box of a pair from the first.
PAIRS = {
    "nearby": lambda rng, boxes: boxes + rng.normal(0, [8, 8, 1, 1, 60], boxes.shape),
    "duplicates": lambda rng, boxes: boxes,
    "almost_duplicates": lambda rng, boxes: boxes + rng.normal(0, 1e-4, boxes.shape),
    "parallel": lambda rng, boxes: boxes + rng.normal(0, [8, 8, 0, 0, 0], boxes.shape),
    "sharing_edges": lambda rng, boxes: boxes * [1, 1, 0.5, 1, 1],
    "inside": lambda rng, boxes: boxes * [1, 1, 0.1, 0.1, -1],
    "quarter_turn": lambda rng, boxes: np.add(boxes[:, [0, 1, 3, 2, 4]], [0, 0, 0, 0, 90]),
    "many_turns": lambda rng, boxes: boxes + rng.normal(0, [3, 3, 0, 0, 1e4], boxes.shape),
}


@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.parametrize("kind", PAIRS)
def test_rotated_iou(device, kind, offset):
    rng = np.random.default_rng(0)
    first = rng.uniform([offset, offset, 5, 5, -360], [offset + 100, offset + 100, 60, 60, 360], (150, 5))
    first[:40, 4] = np.round(first[:40, 4] / 45) * 45
    first, second = np.float32(first), np.float32(PAIRS[kind](rng, first))
    exact = [polygon_iou(a, b[None])[0] for a, b in zip(polygons(first), polygons(second), strict=True)]
    np.testing.assert_allclose(_rotated_ious(device, first, second), exact, rtol=0, atol=3e-6)


def test_sine_and_cosine(device):
    """A unit square slides along its own side by 1/2 only if the engine turns it as float64 does."""
    degrees = np.float32(np.linspace(-720, 720, 401))
    radians, ones = np.radians(degrees.astype(float)), np.ones(401)
    first = np.c_[0 * ones, 0 * ones, ones, ones, degrees]
    second = np.c_[np.cos(radians) / 2, -np.sin(radians) / 2, ones, ones, degrees]
    np.testing.assert_allclose(_rotated_ious(device, first, second), 1 / 3, rtol=0, atol=3e-7)


def test_quarter_turns_are_exact(device):
    second = [[0, 1, *((2, 4) if turns % 2 else (4, 2)), 90 * turns] for turns in range(-8, 9)]
    assert _rotated_ious(device, [[0, 0, 4, 4, 0]] * 17, second).tolist() == [0.5] * 17
