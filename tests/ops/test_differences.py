"""Where boxsieve differs from the originals on purpose. `docs/operators.md` lists the same."""

import numpy as np
import pytest

import boxsieve
from boxsieve import padded
from tests.ops.cases import disjoint_boxes
from tests.ops.dialects import DETECTORS, PROPOSERS, survivors


def test_efficient_nms_caps_candidates_only_on_request(device):
    boxes = np.float32([[0, 0, 10, 10]] * 5500 + [[50, 50, 60, 60]])[None]
    scores = np.linspace(0.9, 0.5, 5501, dtype=np.float32)[None, :, None]
    for cap, rows in ((None, [0, 5500]), (-1, [0, 5500]), (5000, [0, -1])):
        found = device.run(boxsieve.efficient_nms, boxes, scores, max_output_boxes=2, pre_top_k=cap)
        assert found.detection_indices.tolist() == [rows]


def test_yolo_nms_looks_past_30000_candidates(device):
    prediction = np.float32([[5, 5, 10, 10, 0.9]] * 30001 + [[55, 55, 10, 10, 0.5]]).T.copy()[None]
    assert device.run(boxsieve.yolo_nms, prediction, max_det=2).detection_indices.tolist() == [[0, 30001]]


def test_rejected_candidates_are_not_output_at_low_thresholds(device):
    arrays = disjoint_boxes(2)[None], np.float32([[[0.9, 0.002], [0.9, 0.0005]]])
    found = device.run(boxsieve.efficient_nms, *arrays, score_threshold=0.001, background_class=0, max_output_boxes=3)
    assert (found.num_detections.tolist(), found.detection_indices.tolist()) == ([[1]], [[0, -1, -1]])


def test_tied_detections_go_by_box_then_class_except_in_caffe2(device):
    boxes, scores = disjoint_boxes(2), np.full((2, 2), 0.5, np.float32)
    by_box = [
        device.run(boxsieve.efficient_nms, boxes[None], scores[None], max_output_boxes=3),
        device.run(padded.combined_nms, boxes[None, :, None], scores[None], 3, 3),
        device.run(boxsieve.yolo_nms, np.c_[boxes, scores].T.copy()[None], multi_label=True, max_det=3),
    ]
    for found in by_box:
        assert (found.detection_indices.tolist(), found.detection_classes.tolist()) == ([[0, 0, 1]], [[0, 1, 0]])
    found = device.run(boxsieve.box_with_nms_limit, np.full((2, 3), 0.5, "f4"), np.tile(boxes, 3), detections_per_im=3)
    assert (found.keeps.tolist(), found.classes.tolist()) == ([0, 1, 0], [1, 1, 2])


def test_tied_proposals_go_by_row_column_and_anchor(device):
    head, anchors = (np.ones((1, 2, 2, 2), "f4"), np.zeros((1, 8, 2, 2), "f4")), disjoint_boxes(8)
    found = device.run(boxsieve.generate_proposals, *head, np.float32([[500, 500]]), anchors, pre_nms_top_n=5)
    np.testing.assert_array_equal(found.rpn_rois, anchors[:5])


def test_retinanet_pads_with_zeros_not_suppressed_boxes(device):
    arrays = np.float32([[0.9, 0.8]]), np.float32([[1, 1, 9, 9, 1, 1, 9, 8]]), np.float32([[3, 3]])
    found = device.run(boxsieve.retinanet_nms, *arrays, nms_thresh=0.5, detections_per_im=2)
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[1, 1, 9, 9, 0, 0, 0, 0]], [[3, 0]])


def test_tvm_rows_past_the_total_are_zero(device):
    found = device.run(boxsieve.tvm_all_class_nms, np.float32([[[0, 0, 9, 9]] * 2]), np.float32([[[0.5, 0.9]]]), 5, 0.5)
    assert found.selected_indices.tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("name", [*DETECTORS, *PROPOSERS])
def test_a_box_that_is_not_finite_is_dropped(device, name):
    boxes = [[np.nan, 0, 10, 10], [0, 0, np.inf, 10], [0, -np.inf, 10, 10], [0, 0, 10, 10]]
    assert survivors(device, name, boxes) == [3]


@pytest.mark.parametrize("name", [*DETECTORS, *PROPOSERS])
def test_float64_is_computed_in_float32(device, name):
    assert survivors(device, name, [[0, 0, 10, 10], [1, 0, 11, 10]], [0.5, 0.5 + 1e-12], dtype=np.float64) == [0]


@pytest.mark.parametrize(("second", "count"), [([1, 0], 2), ([0, 1], 1)])
def test_retinanet_turns_each_box_by_its_own_angle(device, second, count):
    arrays = np.float32([[0.9, 0.8]]), np.float32([[0, 0, 40, 4, 0, 1, 0, 0, 40, 4, *second]]), np.zeros((1, 2), "f4")
    found = device.run(padded.retinanet_nms, *arrays, nms_thresh=0.9999, detections_per_im=2, rotated=True)
    assert found.num_detections.item() == count  # duplicates have IoU 1: no corner is nudged


def _tvm(device, rows, **options):
    counts, indices = np.int32([len(rows)]), np.arange(len(rows), dtype=np.int32)[None]
    return device.run(boxsieve.tvm_nms, np.float32([rows]), counts, indices, **options)


@pytest.mark.parametrize(("id_", "score"), [(0, 0), (0, -2), (-1, 0.5)])
def test_tvm_scores_and_ids_at_or_below_zero_are_ordinary(device, id_, score):
    rows = [[id_, score, 0, 0, 9, 9], [id_, score, 0, 0, 9, 9], [id_, score, 20, 0, 29, 9]]
    assert _tvm(device, rows).box_indices.tolist() == [[0, 2, -1]]
    data = np.float32([rows])
    found = device.run(boxsieve.tvm_all_class_nms, data[..., 2:], data[:, None, :, 1], -1, 0.5, -3.0)
    assert found.selected_indices[:, 2].tolist() == [0, 2, 0]


@pytest.mark.parametrize("threshold", [0.0, -1.0])
def test_tvm_without_a_positive_iou_threshold_still_sorts_and_limits(device, threshold):
    rows = [[0, score, 0, 0, 9, 9] for score in (0.2, 0.9, 0.6)]
    assert _tvm(device, rows, iou_threshold=threshold, max_output_size=2).box_indices.tolist() == [[1, 2, -1]]
    data = np.float32([rows])
    found = device.run(boxsieve.tvm_all_class_nms, data[..., 2:], data[:, None, :, 1], 2, threshold)
    assert found.selected_indices[:, 2].tolist() == [1, 2, 0]


def test_tvm_invalid_to_bottom_keeps_negative_coordinates(device):
    rows, columns = [[-5, -5, 9, 9, 0.5]], {"coord_start": 0, "score_index": 4, "id_index": -1}
    assert _tvm(device, rows, return_indices=False, invalid_to_bottom=True, **columns).tolist() == [rows]


def test_paddle_s_zero_row_is_not_counted_in_the_padded_form(device):
    arrays = np.ones((1, 1, 1, 1), "f4"), np.zeros((1, 4, 1, 1), "f4"), np.float32([[50, 50]]), disjoint_boxes(1)
    exact = device.run(boxsieve.generate_proposals, *arrays, min_size=20.0)
    assert [array.tolist() for array in exact] == [[[0, 0, 0, 0]], [[0]], [1]]
    assert device.run(padded.generate_proposals, *arrays, min_size=20.0).rpn_rois_num.tolist() == [[0]]
