"""The small rules on which the originals disagree, each on the smallest input that shows it."""

import numpy as np
import pytest

import boxsieve
from tests.ops.dialects import DETECTORS, survivors

REORDERING = {"combined_nms", "efficient_nms", "onnx_nms", "tvm_all_class_nms", "tvm_nms"}


@pytest.mark.parametrize("swapped", [[10, 0, 0, 10], [0, 10, 10, 0], [10, 10, 0, 0]], ids=["x", "y", "both"])
@pytest.mark.parametrize("name", DETECTORS)
def test_swapped_corners_overlap_only_where_they_are_reordered(device, name, swapped):
    expected = [0] if name in REORDERING else [0, 1]
    assert survivors(device, name, [swapped, [0, 0, 10, 11]]) == expected


@pytest.mark.parametrize("name", DETECTORS)
def test_only_caffe2_lets_an_empty_box_suppress_another(device, name):
    expected = [0] if name == "box_with_nms_limit" else [0, 1]
    assert survivors(device, name, [[0, 0, 0, 10], [50, 50, 50, 60]]) == expected


@pytest.mark.parametrize(
    ("name", "default", "passes"),
    [
        ("box_with_nms_limit", 0.05, False),
        ("efficient_nms", 0.05, True),
        ("retinanet_nms", 0, False),
        ("tvm_all_class_nms", -1, False),
        ("yolo_nms", 0.25, False),
    ],
)
def test_scores_one_float_either_side_of_the_threshold(device, name, default, passes):
    scores = np.nextafter(np.float32(default), np.float32([2, default, -2]))
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
    assert survivors(device, name, boxes, scores) == ([0, 1] if passes else [0])


def test_boxes_less_than_a_pixel_apart_overlap_in_caffe2_but_not_in_paddle(device):
    head, anchors = (
        (np.ones((1, 2, 1, 1), "f4"), np.zeros((1, 8, 1, 1), "f4")),
        np.float32([[0, 0, 4, 4], [4.5, 0, 9, 4]]),
    )
    info, options = np.float32([[50, 50, 1]]), {"nms_thresh": 0.01, "min_size": 1}
    caffe2 = device.run(boxsieve.caffe2_generate_proposals, *head, info, anchors, **options)
    paddle = device.run(boxsieve.generate_proposals, *head, info[:, :2], anchors, pixel_offset=True, **options)
    assert (len(caffe2.rois), len(paddle.rpn_rois)) == (1, 2)
