"""Both engines give the same bits at the kernels' boundaries, on hard inputs and at the workloads' full size."""

import numpy as np
import pytest

import boxsieve
from boxsieve.cuda.declarations import PACK_TILE, SELECT_TILE, STRIP, WAVE
from tests.cuda.comparison import assert_matches_cpu
from tests.cuda.workload_calls import WORKLOADS, crowd, workload
from tests.ops.cases import disjoint_boxes


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def in_one_class(boxes, scores, limit, **options):
    """A limit up to 512 takes the narrow route, and a higher one the wide route."""
    arrays = {"boxes": boxes[None], "scores": scores[None, :, None]}
    return {**arrays, "score_threshold": 0.0, "max_output_boxes": limit, **options}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(cuda, name):
    operator, arguments = workload(name, 1 if name == "crowd" else 2)
    assert_matches_cpu(cuda, getattr(boxsieve, operator), **arguments)


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "equal scores"])
@pytest.mark.parametrize("count", around(32, STRIP, PACK_TILE, 1024, SELECT_TILE, WAVE))
def test_box_counts_around_each_boundary(cuda, emulated, count, tied):
    boxes, scores = crowd(count, count)
    scores, emulated.seed = np.full_like(scores, 0.5) if tied else scores, count
    assert_matches_cpu(cuda, boxsieve.nms, boxes, scores, 0.5)
    assert_matches_cpu(cuda, boxsieve.efficient_nms, **in_one_class(boxes, scores, 512, iou_threshold=0.1))


@pytest.mark.parametrize("limit", around(32, STRIP, PACK_TILE, 1024))
def test_limits_around_each_boundary(cuda, limit):
    boxes, scores = disjoint_boxes(3000), crowd(3000)[1]
    result = assert_matches_cpu(cuda, boxsieve.efficient_nms, **in_one_class(boxes, scores, limit))
    assert result.num_detections == limit
    assert_matches_cpu(cuda, boxsieve.efficient_nms, **in_one_class(boxes, scores, 3000, pre_top_k=limit))
    by_class = np.random.default_rng(limit).integers(1, 50, (3000, 4)).astype(np.float32)
    assert_matches_cpu(cuda, boxsieve.box_with_nms_limit, by_class, np.tile(boxes, 4), detections_per_im=limit)


@pytest.mark.parametrize("limit", [WAVE - 1, WAVE, WAVE + 1, 2 * WAVE + 300])
def test_a_limit_near_the_end_of_a_wave(cuda, limit):
    scores = crowd(2 * WAVE + 300)[1]
    result = assert_matches_cpu(
        cuda, boxsieve.efficient_nms, **in_one_class(disjoint_boxes(len(scores)), scores, limit)
    )
    assert result.num_detections == limit


def test_class_limits_labels_and_ranks_carry_across_waves(cuda):
    boxes, scores = crowd(WAVE + 3000)
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, len(scores))
    assert_matches_cpu(cuda, boxsieve.batched_nms, boxes, scores, labels, 0.5)
    data, counts = np.float32(np.c_[labels, scores, boxes])[None], np.int32([len(scores)])
    assert_matches_cpu(cuda, boxsieve.tvm_nms, data, counts, np.int32(labels)[None], return_indices=False)
    options = {"class_agnostic": True, "max_output_boxes": 9000, "max_output_boxes_per_class": 4000}
    pairs = np.float32(np.c_[scores, scores] * rng.random((len(scores), 2)))[None]
    assert_matches_cpu(cuda, boxsieve.efficient_nms, boxes[None], pairs, iou_threshold=0.7, **options)


def test_rotated_boxes_across_waves(cuda):
    boxes, scores = crowd(WAVE + 500)
    angles = np.random.default_rng(0).uniform(-30, 30, len(scores))
    turned = np.float32(np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles])
    assert_matches_cpu(cuda, boxsieve.nms_rotated, turned, scores, 0.4, unit="degrees", clockwise=True)


@pytest.mark.parametrize("limit", [512, 2000], ids=["narrow", "wide"])
@pytest.mark.parametrize("kind", ["all equal", "a chain"])
def test_boxes_that_all_depend_on_each_other(cuda, kind, limit):
    """In the chain each box suppresses only the next, so every round settles just one."""
    step = 3 * (kind == "a chain")
    boxes = np.float32(np.arange(1300)[:, None] * [step, 0, step, 0] + [0, 0, 10, 10])
    result = assert_matches_cpu(cuda, boxsieve.efficient_nms, **in_one_class(boxes, np.ones(1300, np.float32), limit))
    assert result.num_detections == (min(650, limit) if step else 1)


@pytest.mark.parametrize("limit", [512, 6000], ids=["narrow", "wide"])
@pytest.mark.parametrize("kind", ["outliers", "two values", "denormal", "every exponent"])
def test_scores_that_one_histogram_cannot_split(cuda, kind, limit):
    rng, count = np.random.default_rng(0), 9000
    scores = {
        "outliers": np.where(rng.random(count) < 0.002, 1e30, 0.5 + rng.integers(0, 3, count) * 2.0**-24),
        "two values": rng.choice([0.0, -0.0, np.inf], count),
        "denormal": rng.integers(0, 3000, count) * 1.5e-45,
        "every exponent": 2.0 ** rng.integers(-149, 127, count),
    }[kind]
    arguments = in_one_class(disjoint_boxes(count), np.float32(scores), limit)
    assert assert_matches_cpu(cuda, boxsieve.efficient_nms, **arguments).num_detections == limit


@pytest.mark.parametrize("scale", [1e-24, 1e-20, 1e-11, 1e-9, 1e-3, 1e14, 1e17, 1e19, 1e35])
@pytest.mark.parametrize("plus_one", [False, True])
def test_boxes_whose_areas_underflow_or_overflow(cuda, scale, plus_one):
    boxes, scores = crowd(600)
    arguments = np.c_[scores, scores], np.float32(np.c_[boxes, boxes] * scale)
    assert_matches_cpu(cuda, boxsieve.box_with_nms_limit, *arguments, legacy_plus_one=plus_one, detections_per_im=0)


@pytest.mark.parametrize("threshold", [0.01, 0.3, 0.5, 0.7, 0.99])
@pytest.mark.parametrize("origin", [0, 1000, 2**22])
def test_pairs_just_either_side_of_the_threshold(cuda, threshold, origin):
    """A box and its left or right part come closest to failing the quick test of their reaches."""
    rng, count = np.random.default_rng(origin), 1500
    left, width = origin + 100.0 * np.arange(count), rng.uniform(1, 60, count)
    part = width * threshold * rng.uniform(0.999, 1.001, count)
    start = np.where(rng.random(count) < 0.5, left, left + width - part)
    x = np.r_[np.c_[left, left + width], np.c_[start, start + part]]
    boxes = np.float32(np.c_[x[:, 0], np.zeros(2 * count), x[:, 1], np.full(2 * count, 8)])
    kept = assert_matches_cpu(cuda, boxsieve.nms, boxes, np.float32(rng.random(2 * count)), threshold)
    assert count < len(kept) < 2 * count


@pytest.mark.parametrize("images", around(256, 512))
def test_more_images_than_a_block_has_threads(cuda, images):
    rng = np.random.default_rng(images)
    splits = rng.integers(0, 4, images).astype(np.int32)
    boxes, scores = np.tile(crowd(splits.sum())[0], 3), np.float32(rng.random((splits.sum(), 3)))
    assert_matches_cpu(cuda, boxsieve.box_with_nms_limit, scores, boxes, splits)


def test_more_tiles_than_the_grid_has_blocks(cuda):
    """So many images leave each a single block, which must loop."""
    rng = np.random.default_rng(0)
    boxes, scores = np.float32(rng.random((1, 700, 4)) * 99), np.float32(rng.random((2100, 3, 700)))
    assert_matches_cpu(cuda, boxsieve.onnx_nms, np.repeat(boxes, 2100, 0), scores, 2, 0.5, 0.999)
    data = np.float32(rng.random((2100, 600, 2)))
    assert_matches_cpu(cuda, boxsieve.get_valid_counts, data, 0.1)


def test_every_half_precision_value_is_read_alike(cuda):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1, 64)
    data = np.dstack([np.ones((1, 1024, 2), np.float16), values])
    assert assert_matches_cpu(cuda, boxsieve.get_valid_counts, data).valid_count == 1024


def test_exp_sine_cosine_and_sigmoid_round_alike(cuda):
    rng, count = np.random.default_rng(0), 20_000
    rois = np.float32(np.c_[rng.uniform(1, 99, (count, 4)), rng.uniform(-400, 400, count)])
    deltas = np.float32(np.c_[rng.normal(0, 1, (count, 2)), rng.uniform(-110, 6, (count, 2)), rng.normal(0, 1, count)])
    assert_matches_cpu(cuda, boxsieve.bbox_transform, rois, deltas, np.float32([[900, 900, 1]]), rotated=True)
    logits = np.float32(rng.uniform(-110, 30, 3000))
    assert_matches_cpu(
        cuda, boxsieve.efficient_nms, **in_one_class(disjoint_boxes(3000), logits, 3000, score_activation=True)
    )
    options = {"rotated": True, "soft_nms_enabled": True, "soft_nms_method": "gaussian", "detections_per_im": 0}
    scores = np.float32(rng.random((300, 2)))
    assert_matches_cpu(cuda, boxsieve.box_with_nms_limit, scores, rois[:600].reshape(300, 10), **options)


def test_nan_labels_keep_their_sign_and_payload(cuda):
    labels = np.uint32([0, 0x80000000, 0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7FC00000]).view(np.float32)
    boxes, scores = np.float32([[0, 0, 1, 1]] * 6), np.arange(6, 0, -1, dtype=np.float32)
    assert_matches_cpu(cuda, boxsieve.batched_nms, boxes, scores, labels, 0.5)
