"""Inputs aimed at the engines' shortcuts: the reach, the sweep, the grid, the sampled cut and the radix sort."""

import numpy as np
import pytest

import boxsieve
from tests.ops.cases import clustered_boxes
from tests.ops.reference import expect
from tests.ops.reference.geometry import best_first, corners
from tests.ops.reference.outputs import assert_matches

COUNT = 700  # enough survivors to build the grid, and at most thresholds to rebuild it


def _with(rng, boxes, share, columns, factor):
    boxes[rng.random(len(boxes)) < share, columns] *= factor
    return boxes


def _pairs_at_the_edge(rng, boxes):
    """One box of each pair lies at the very edge of the other: as far off centre as their IoU allows."""
    boxes[:, :2] = rng.uniform(0, 1500, (len(boxes), 2))
    inner, outer, axis = boxes[::2], boxes[1::2], rng.integers(2)
    outer[:] = inner
    outer[:, 2 + axis] /= rng.choice([0.1, 0.24, 0.25, 0.3, 0.5, 0.7, 0.9], len(inner)) * 1.002
    outer[:, axis] += (outer[:, 2 + axis] - inner[:, 2 + axis]) / 2 * rng.choice([-1, 1], len(inner))
    return boxes


def _pairs_side_by_side(rng, boxes):
    """The boxes of each pair are alike, and as far apart as their IoU allows."""
    boxes[:, :2] = rng.uniform(0, 1500, (len(boxes), 2))
    first, second, axis = boxes[::2], boxes[1::2], rng.integers(2)
    iou = rng.choice([0.1, 0.24, 0.25, 0.3, 0.5, 0.7, 0.9], len(first)) * 1.0001
    second[:] = first
    second[:, axis] += first[:, 2 + axis] * (1 - iou) / (1 + iou)
    return boxes


# Each changes rows of (cx, cy, w, h).
SCENES = {
    "plain": lambda rng, boxes: boxes,
    "at_the_edge": _pairs_at_the_edge,
    "whole": lambda rng, boxes: np.round(boxes / 4),
    "under_a_pixel": lambda rng, boxes: boxes / 25,
    "tiny": lambda rng, boxes: boxes * 1e-11,
    "denormal_areas": lambda rng, boxes: boxes * 1e-22,
    "huge": lambda rng, boxes: boxes * 5e13,
    "areas_overflow": lambda rng, boxes: boxes * 1e18,
    "far_away": lambda rng, boxes: np.add(boxes, [3e7, -1e6, 0, 0]),
    "outliers": lambda rng, boxes: _with(rng, boxes, 0.1, slice(2), 1e30),
    "mixed_scales": lambda rng, boxes: boxes * (10.0 ** rng.integers(-2, 3, (len(boxes), 1))) ** [0, 0, 1, 1],
    "slivers": lambda rng, boxes: _with(rng, boxes, 0.5, slice(2, 4), [30, 0.1]),
    "one_line": lambda rng, boxes: boxes * [20, 0, 1, 1],
    "one_centre": lambda rng, boxes: np.c_[boxes[:, :2] * 0, 2 ** rng.uniform(-12, 12, (len(boxes), 2))],
    "empty_boxes": lambda rng, boxes: _with(rng, boxes, 0.2, 2, 0),
    "swapped": lambda rng, boxes: _with(rng, _with(rng, boxes, 0.2, 2, -1), 0.2, 3, -1),
    "side_by_side": _pairs_side_by_side,
}


def _scene(scene, threshold):
    rng = np.random.default_rng([list(SCENES).index(scene), int(abs(threshold) * 1000)])
    return rng, SCENES[scene](rng, clustered_boxes(rng, COUNT, 2)), np.float32(rng.uniform(0.1, 1, COUNT))


def _check(device, name, **arguments):
    assert_matches(device.run(getattr(boxsieve, name), **arguments), expect(name, arguments).exact)


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.24, 0.25, 0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("scene", SCENES)
def test_many_kept_boxes(device, scene, threshold):
    _, boxes, scores = _scene(scene, threshold)
    _check(device, "nms", boxes=np.float32(corners(boxes)), scores=scores, iou_threshold=threshold)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.9])
@pytest.mark.parametrize("scene", SCENES)
def test_many_kept_boxes_by_intersection_over_the_smaller(device, scene, threshold):
    _, boxes, scores = _scene(scene, threshold)
    _check(device, "nms", boxes=np.float32(corners(boxes)), scores=scores, iou_threshold=threshold, metric="ios")


@pytest.mark.parametrize(("threshold", "plus_one"), [(0.0, True), (0.1, True), (0.25, True), (0.7, True), (0.3, False)])
@pytest.mark.parametrize("scene", SCENES)
def test_many_kept_boxes_under_caffe2_rules(device, scene, threshold, plus_one):
    _, boxes, scores = _scene(scene, threshold)
    options = {"nms": threshold, "legacy_plus_one": plus_one, "cls_agnostic_bbox_reg": True, "detections_per_im": 0}
    _check(device, "box_with_nms_limit", scores=np.c_[scores, scores], boxes=np.float32(corners(boxes)), **options)


@pytest.mark.parametrize(("threshold", "eta"), [(0.9, 0.998), (0.9, 0.5), (0.6, 0.3), (0.7, 0.0)])
@pytest.mark.parametrize("scene", ["plain", "at_the_edge", "whole", "slivers"])
def test_many_kept_boxes_under_a_falling_threshold(device, scene, threshold, eta):
    _, boxes, scores = _scene(scene, threshold)
    head = {"scores": scores.reshape(1, 1, 1, -1), "bbox_deltas": np.zeros((1, 4, 1, COUNT), np.float32)}
    options = {"nms_thresh": threshold, "eta": eta, "pixel_offset": eta < 0.4, "im_shape": np.float32([[2e3, 2e3]])}
    _check(device, "generate_proposals", anchors=np.float32(corners(boxes)), **head, **options)


@pytest.mark.parametrize("threshold", [0.01, 0.3, 0.7])
@pytest.mark.parametrize("scene", ["plain", "tiny", "huge", "far_away", "mixed_scales", "one_line", "empty_boxes"])
def test_many_kept_rotated_boxes(device, scene, threshold):
    rng, boxes, scores = _scene(scene, threshold)
    rotated = np.float32(np.c_[boxes, rng.choice([0, 45, 100], COUNT) + rng.normal(0, 5, COUNT)])
    options = {"iou_threshold": threshold, "unit": "degrees", "clockwise": False}
    _check(device, "nms_rotated", boxes=rotated[:450], scores=scores[:450], **options)


@pytest.mark.parametrize("scene", ["plain", "at_the_edge", "mixed_scales", "empty_boxes"])
def test_groups_with_and_without_a_grid_share_a_chunk(device, scene):
    rng, boxes, scores = _scene(scene, 0.7)
    labels = rng.choice(3, COUNT // 2, p=[0.45, 0.35, 0.2]).repeat(2)
    _check(device, "batched_nms", boxes=np.float32(corners(boxes)), scores=scores, idxs=labels, iou_threshold=0.7)


@pytest.mark.parametrize("width", [1, 3, 49, 107])  # 49 * (1 / 49) and 107 * (1 / 107) round to less than 1
def test_every_cell_of_a_map_gets_its_own_anchor(device, width):
    scores = -np.arange(5 * width, dtype=np.float32).reshape(1, 1, 5, width)
    head = scores, np.zeros((1, 4, 5, width), np.float32), np.float32([[2e3, 2e3]]), np.float32([[0, 0, 4, 4]])
    found = device.run(boxsieve.generate_proposals, *head, anchor_strides=(8, 16))
    assert found.rpn_rois[:, :2].tolist() == [[8 * x, 16 * y] for y in range(5) for x in range(width)]


def test_every_box_has_its_own_label(device):
    boxes, labels = np.float32([[0, 0, 9, 9]] * 3000), np.arange(3000) % 1500 << 40
    kept = device.run(boxsieve.batched_nms, boxes, np.ones(3000, np.float32), labels, 0.5)
    assert kept.tolist() == list(range(1500))


def _neighbours(rng, count, centres, spread):
    """Scores a few floats away from a few values."""
    return (rng.choice(np.float32(centres), count).view(np.int32) + rng.integers(0, spread, count, np.int32)).view("f4")


SCORES = {
    "uniform": lambda rng, count: rng.random(count),
    "ascending": lambda rng, count: np.arange(count),
    "descending": lambda rng, count: -np.arange(count),
    "all_equal": lambda rng, count: np.ones(count),
    "two_values": lambda rng, count: rng.random(count) < 0.01,
    "signed_zeros": lambda rng, count: rng.choice([0.0, -0.0], count),
    "clusters": lambda rng, count: _neighbours(rng, count, [-1e30, -0.5, 0.0, 0.9, 1e30], 40),
    "cluster_and_outlier": lambda rng, count: np.r_[_neighbours(rng, count - 1, [0.5], 5000), -np.inf],
    "any_bits": lambda rng, count: rng.integers(0, 2**32, count, np.uint32).view(np.float32),
    "mostly_nan": lambda rng, count: np.where(rng.random(count) < 0.97, np.nan, rng.random(count)),
    "periodic": lambda rng, count: np.arange(count) % 64 + rng.random(count),
}


def _ranking(device, scores, top_k):
    """The order of the candidates, with suppression off."""
    data, indices = np.zeros((1, len(scores), 6), np.float32), np.arange(len(scores), dtype=np.int32)[None]
    data[0, :, 1] = scores
    found = device.run(boxsieve.tvm_nms, data, np.int32([len(scores)]), indices, iou_threshold=0.0, top_k=top_k)
    return found.box_indices[0, : found.valid_box_count[0, 0]]


@pytest.mark.parametrize(("count", "top_k"), [(24, 0), (25, 0), (3000, 0), (4097, 2048), (9000, 1), (9000, 300)])
@pytest.mark.parametrize("kind", SCORES)
def test_candidates_come_by_score_then_index(device, kind, count, top_k):
    scores = np.float32(SCORES[kind](np.random.default_rng(count), count))
    np.testing.assert_array_equal(_ranking(device, scores, top_k), best_first(scores, top=top_k or None))


@pytest.mark.parametrize(
    "options",
    [{"background_class": 0}, {"score_threshold": [2.0, 0.1]}, {"background_class": 0, "score_threshold": 0.49}],
)
def test_top_k_when_the_best_scores_are_not_candidates(device, options):
    rng = np.random.default_rng(0)
    scores = np.float32(rng.uniform([0.5, 0], [1, 0.5], (1, 3000, 2)))
    boxes = np.float32(corners(clustered_boxes(rng, 3000)))[None]
    _check(device, "efficient_nms", boxes=boxes, scores=scores, pre_top_k=200, max_output_boxes=200, **options)


@pytest.mark.parametrize("threshold", [0.01, 0.3, 0.5, 0.7, 0.99])
@pytest.mark.parametrize("plus_one", [False, True])
def test_overlaps_within_rounding_of_the_threshold(device, threshold, plus_one):
    """The division-free sweep must leave these to the exact IoU. The kept boxes fill a chunk of their own."""
    rng = np.random.default_rng(int(threshold * 100))
    sizes, owner = rng.uniform(200, 900, (64, 2)), np.arange(640) % 64
    shrunk = (sizes[owner] + plus_one) * np.c_[threshold * (1 + rng.uniform(-3e-7, 3e-7, 640)), np.ones(640)] - plus_one
    top_left = np.c_[np.zeros(704), 1000 * np.r_[np.arange(64), owner]]
    boxes = np.float32(np.c_[top_left, top_left + np.r_[sizes, shrunk]])
    scores = np.float32(np.c_[np.zeros(704), np.linspace(1, 0.5, 704)])
    options = {"nms": threshold, "detections_per_im": 0, "cls_agnostic_bbox_reg": True, "legacy_plus_one": plus_one}
    _check(device, "box_with_nms_limit", scores=scores, boxes=boxes, **options)
