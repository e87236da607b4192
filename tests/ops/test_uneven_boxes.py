"""Scenes that no one grid suits, which send kept boxes to the hashed grid's far buckets and to the R-tree."""

import functools

import numpy as np
import pytest

import boxsieve
from boxsieve.bench.scenes import SCENES
from boxsieve.cpu.engine import CPU_ENGINE
from tests.ops.reference import expect
from tests.ops.reference.geometry import best_first, corners, fast
from tests.ops.reference.outputs import assert_matches

COUNT = 1500  # enough for three grids, and for a tree of four levels
UNEVEN = ["mixed sizes", "mixed sizes and shapes", "small ones first", "a few huge"]


def _with_rivals(scene, threshold, count=COUNT):
    """Every third box gets a rival that only just exceeds the threshold, as far off in place or size as that allows."""
    rng = np.random.default_rng([list(SCENES).index(scene), int(threshold * 100)])
    rows = SCENES[scene](rng, count)
    rivals, t = rows[::3].copy(), threshold * 1.0005 + 1e-3
    each, axis = np.arange(len(rivals)), rng.integers(0, 2, len(rivals))
    size, factor = rivals[each, 2 + axis], rng.choice([t, 1, 1 / t], len(rivals))
    shift = np.where(factor == 1, (1 - t) / (1 + t), (factor - 1) / 2) * rng.choice([-1, 1], len(rivals))
    rivals[each, axis] += size * shift
    rivals[each, 2 + axis] *= factor
    rivals[:, 4] *= rng.random(len(rivals))
    rows = np.r_[rows, rivals]
    return rng, rows[:, :4], np.float32(rows[:, 4])


def _check(device, name, **arguments):
    assert_matches(device.run(getattr(boxsieve, name), **arguments), expect(name, arguments).exact)


@pytest.mark.parametrize(("metric", "threshold"), [("iou", 0.05), ("iou", 0.5), ("iou", 0.8), ("ios", 0.5)])
@pytest.mark.parametrize("scene", SCENES)
def test_upright_boxes(device, scene, metric, threshold):
    _, boxes, scores = _with_rivals(scene, threshold)
    _check(device, "nms", boxes=np.float32(corners(boxes)), scores=scores, iou_threshold=threshold, metric=metric)


@pytest.mark.parametrize("scene", UNEVEN)
def test_groups_with_trees_of_their_own_share_a_chunk(device, scene):
    rng, boxes, scores = _with_rivals(scene, 0.2)
    labels = rng.choice(3, len(scores), p=[0.55, 0.4, 0.05])
    _check(device, "batched_nms", boxes=np.float32(corners(boxes)), scores=scores, idxs=labels, iou_threshold=0.2)


def test_boxes_too_alike_for_a_tree_to_skip_any(device):
    """Each of 1,024 survivors has a copy, and nothing else suppresses that."""
    rng = np.random.default_rng(0)
    corner = 0.3 * np.stack(np.divmod(np.r_[rng.permutation(1024), rng.permutation(1024)], 32), -1)
    boxes, scores = np.float32(np.c_[corner, corner + 1000]), np.linspace(1, 0.5, 2048, dtype=np.float32)
    assert device.run(boxsieve.nms, boxes, scores, 0.9995).tolist() == list(range(1024))


def _irregular(rng, boxes):
    """Empty, swapped, tiny and vast boxes. Whole numbers let a negative area cancel a positive one."""
    boxes = np.ceil(boxes)
    for factors in ([0, 1], [0, 0], [-1, 1], [-1, -1], [1e-12, 1]):
        boxes[rng.random(len(boxes)) < 0.04, 2:] *= factors
    boxes[rng.random(len(boxes)) < 0.01, 2:] *= [1e16, 1e-3]
    return np.float32(corners(boxes))


@pytest.mark.parametrize("metric", ["iou", "ios"])
@pytest.mark.parametrize("scene", UNEVEN)
def test_irregular_boxes_among_them(device, scene, metric):
    rng, boxes, scores = _with_rivals(scene, 0.3)
    _check(device, "nms", boxes=_irregular(rng, boxes), scores=scores, iou_threshold=0.3, metric=metric)


@pytest.mark.parametrize("plus_one", [False, True])
@pytest.mark.parametrize("scene", UNEVEN)
def test_irregular_boxes_where_nan_suppresses(device, scene, plus_one):
    rng, boxes, scores = _with_rivals(scene, 0.3)
    options = {"nms": 0.3, "legacy_plus_one": plus_one, "cls_agnostic_bbox_reg": True, "detections_per_im": 0}
    _check(device, "box_with_nms_limit", scores=np.c_[scores, scores], boxes=_irregular(rng, boxes), **options)


@pytest.mark.parametrize("scene", UNEVEN)
def test_a_threshold_that_falls_after_a_tree_is_built(device, scene):
    _, boxes, scores = _with_rivals(scene, 0.6)
    head = {"scores": scores.reshape(1, 1, 1, -1), "bbox_deltas": np.zeros((1, 4, 1, len(scores)), np.float32)}
    options = {"nms_thresh": 0.9, "eta": 0.9995, "post_nms_top_n": 0, "im_shape": np.float32([[4e3, 4e3]])}
    _check(device, "generate_proposals", anchors=np.float32(corners(boxes)), **head, **options)


@functools.cache
def _rotated_case(scene):
    rng, boxes, scores = _with_rivals(scene, 0.3, 600)
    boxes = np.float32(np.c_[boxes, rng.normal(0, 1, len(boxes))])
    arguments = {"boxes": boxes, "scores": scores, "iou_threshold": 0.3, "unit": "degrees", "clockwise": True}
    return arguments, expect("nms_rotated", arguments).exact


@pytest.mark.parametrize("scene", ["two clusters", "long and thin", "some empty", *UNEVEN])
def test_rotated_boxes(device, scene):
    arguments, expected = _rotated_case(scene)
    assert_matches(device.run(boxsieve.nms_rotated, **arguments), expected)


@functools.cache
def _gaussian_case(scene):
    """A rival has the centre and the shape of its box, and is about as much smaller as ProbIoU allows."""
    rng = np.random.default_rng(list(SCENES).index(scene))
    rows = np.c_[SCENES[scene](rng, 600) * [8, 8, 8, 8, 1], rng.normal(0, 0.2, 600)]
    rivals = rows[::2] * [1, 1, 1, 1, 0.5, 1]
    rivals[:, 2:4] *= rng.uniform(0.39, 0.43, (300, 1))
    rows = np.float32(np.r_[rows, rivals])
    return rows.T[None].copy(), fast(rows[:, [0, 1, 2, 3, 5]], best_first(rows[:, 4]), 0.45).tolist()


@pytest.mark.parametrize("scene", UNEVEN)
def test_gaussians(device, scene):
    head, expected = _gaussian_case(scene)
    found = device.run(boxsieve.yolo_nms, head, conf_thres=0, iou_thres=0.45, max_det=900, rotated=True)
    assert found.detection_indices[0, : found.num_detections[0, 0]].tolist() == expected


@pytest.mark.parametrize("metric", ["iou", "ios"])
@pytest.mark.parametrize("scene", SCENES)
def test_scratch_memory_for_each_box_is_bounded(scene, metric):
    for count in (5000, 50_000):
        rows = np.float32(SCENES[scene](np.random.default_rng(0), count))
        boxsieve.nms(corners(rows[:, :4]), rows[:, 4], 0.5, metric=metric)
        assert 0 < CPU_ENGINE.scratch_bytes < 400 * count
