"""Small inputs on which other NMS implementations have failed their users, in every operator that can take them."""

import numpy as np
import pytest

import boxsieve
from boxsieve import padded
from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import run_together
from boxsieve.ops.overrides import Overrides
from tests.ops.cases import disjoint_boxes
from tests.ops.dialects import DETECTORS, PROPOSERS, survivors

everywhere = pytest.mark.parametrize("name", [*DETECTORS, *PROPOSERS])


@everywhere
def test_half_precision_areas_do_not_overflow(device, name):
    assert survivors(device, name, [[0, 0, 400, 300], [8, 8, 408, 308]], dtype=np.float16) == [0]


def test_classes_are_not_separated_by_shifting_coordinates(device):
    boxes = np.float32([[10.4, 10, 14.4, 14], [11.6, 10, 15.6, 14], [0, 0, 8000, 8000]])
    scores, classes = np.float32([0.9, 0.8, 0.7]), np.array([1202, 1202, 0])
    assert device.run(boxsieve.batched_nms, boxes, scores, classes, 0.5).tolist() == [0, 2]

    prediction = np.zeros((1, 4 + 1203, 3), np.float32)
    prediction[0, :4] = np.r_[(boxes.T[:2] + boxes.T[2:]) / 2, boxes.T[2:] - boxes.T[:2]]
    prediction[0, 4 + classes, [0, 1, 2]] = scores
    assert device.run(boxsieve.yolo_nms, prediction, iou_thres=0.5, max_det=3).detection_indices.tolist() == [
        [0, 2, -1]
    ]


@everywhere
def test_the_lower_index_wins_a_tie(device, name):
    assert survivors(device, name, [[0, 0, 10, 10], [1, 0, 11, 10]], [0.9, 0.9]) == [0]


@pytest.mark.parametrize("name", sorted({*DETECTORS, *PROPOSERS} - {"nms", "batched_nms"}))
def test_ties_at_the_limit_do_not_exceed_it(device, name):
    assert survivors(device, name, disjoint_boxes(5), [0.8] * 5, limit=3) == [0, 1, 2]


@everywhere
def test_an_iou_equal_to_the_threshold_follows_the_original(device, name):
    boxes = [[0, 0, 3, 3], [0, 0, 3, 1]] if name == "retinanet_nms" else [[0, 0, 4, 4], [0, 0, 4, 2]]  # it counts +1
    suppresses = name in ("efficient_nms", "tvm_nms", "tvm_all_class_nms")
    assert survivors(device, name, boxes) == ([0] if suppresses else [0, 1])


@everywhere
def test_there_is_no_silent_cap_on_candidates(device, name):
    assert survivors(device, name, disjoint_boxes(6000), limit=6000) == list(range(6000))


@pytest.mark.parametrize("name", DETECTORS)
def test_a_line_is_returned_once(device, name):
    assert survivors(device, name, [[0, 0, 10, 10], [20, 20, 20, 30], [40, 40, 50, 50]]) == [0, 1, 2]


@everywhere
def test_a_nan_score_is_never_selected(device, name):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 10], [20, 20, 30, 30]]
    assert survivors(device, name, boxes, [np.nan, 0.9, 0.8]) == [1, 2]


def test_a_huge_size_delta_gives_a_finite_clipped_box(device):
    scores, deltas = np.ones((1, 1, 1, 1), np.float16), np.float16([0, 0, 100, 100]).reshape(1, 4, 1, 1)
    anchors, size, info = np.float32([[0, 0, 10, 10]]), np.float32([[100, 200]]), np.float32([[101, 201, 1]])
    results = [
        device.run(boxsieve.generate_proposals, scores, deltas, size, anchors).rpn_rois,
        device.run(boxsieve.generate_fpn_proposals, [scores], [deltas], size, [anchors]).rpn_rois,
        device.run(boxsieve.caffe2_generate_proposals, scores, deltas, info, anchors).rois[:, 1:],
        device.run(boxsieve.bbox_transform, anchors, deltas.reshape(1, 4), info).box_out,
    ]
    assert [boxes.tolist() for boxes in results] == [[[0, 0, 200, 100]]] * 4


@pytest.mark.parametrize(
    ("boxes", "iou"), [([[500, 400, 120, 30, 37]] * 2, 1.0), ([[0, 0, 10, 10, 0], [0, 0, 10, 10, 45]], 0.70711)]
)
def test_rotated_iou_of_duplicates(device, boxes, iou):
    for threshold, kept in ((iou - 1e-5, [0]), (iou + 1e-5, [0, 1])):
        arguments = np.float32(boxes), np.float32([0.9, 0.8]), threshold
        assert device.run(boxsieve.nms_rotated, *arguments, unit="degrees", clockwise=False).tolist() == kept


def test_an_empty_result_leaves_nothing_of_the_call_before(device):
    data = np.float32(np.c_[[0, 0, 0], [0.9, 0.8, 0.7], disjoint_boxes(3)])[None]
    for scale, count in ((1, 3), (0.1, 0)):
        valid = device.run(boxsieve.get_valid_counts, data * np.float32(scale), 0.5)
        kept = device.run(boxsieve.tvm_nms, valid.out_tensor, valid.valid_count, valid.out_indices)
        assert (valid.valid_count.tolist(), kept.valid_box_count.tolist()) == ([count], [[count]])
    assert all((array == -1).all() for array in (valid.out_tensor, valid.out_indices, kept.box_indices))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_images_of_a_batch_do_not_interfere(device, order):
    boxes = np.float32([[[0, 0, 10, 10], [1, 0, 11, 10]], [[0, 0, 10, 10], [50, 0, 60, 10]]])
    scores = np.float32([[[0.6], [0.9]], [[0.8], [0.7]]])
    found = device.run(boxsieve.efficient_nms, boxes[order], scores[order], max_output_boxes=2)
    assert found.detection_indices[order].tolist() == [[1, -1], [0, 1]]


@everywhere
def test_a_suppressed_box_suppresses_nothing(device, name):
    assert survivors(device, name, [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]) == [0, 2]


def test_no_score_above_the_threshold_counts_zero(device):
    found = device.run(padded.box_with_nms_limit, np.full((3, 2), 0.01, "f4"), np.tile(disjoint_boxes(3), 2))
    assert not any(array.any() for array in found[:4])
    assert found.detection_indices.tolist() == [[-1] * 100]


@pytest.mark.parametrize(("multi_label", "classes"), [(False, [0]), (True, [0, 1])])
def test_a_yolo_box_stands_under_one_class_unless_asked(device, multi_label, classes):
    found = device.run(boxsieve.yolo_nms, np.float32([5, 5, 10, 10, 0.6, 0.4])[None, :, None], multi_label=multi_label)
    assert found.detection_classes[0, : found.num_detections[0, 0]].tolist() == classes


def test_merged_requests_keep_their_own_thresholds(device):
    arrays = {"boxes": device.upload(disjoint_boxes(2)[None]), "scores": device.upload(np.float32([[[0.9], [0.4]]]))}
    results, _ = run_together([OPERATORS["efficient_nms"].prepare(arrays, overrides=Overrides(t)) for t in (0.3, 0.5)])
    assert [device.download(result.num_detections).item() for result in results] == [2, 1]


def test_detections_name_their_source_rows(device):
    arrays = disjoint_boxes(3)[None], np.float32([[[0.2], [0.9], [0.6]]])
    found = device.run(boxsieve.efficient_nms, *arrays, score_threshold=0.5, max_output_boxes=3)
    assert found.detection_indices.tolist() == [[1, 2, -1]]
