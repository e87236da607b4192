"""What serving adds to an operator: merged calls, a request's overrides, and boxes mapped back to the photo."""

import numpy as np
import pytest

from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import run_together
from boxsieve.ops.overrides import Overrides
from tests.ops.cases import OPERATOR_NAMES, disjoint_boxes, map_arrays, random_call
from tests.ops.reference import expect
from tests.ops.reference.outputs import assert_matches

# The operator's own keywords for a request's score and IoU thresholds.
THRESHOLDS = {
    "box_with_nms_limit": ("score_thresh", "nms"),
    "combined_nms": ("score_threshold", "iou_threshold"),
    "efficient_nms": ("score_threshold", "iou_threshold"),
    "generate_fpn_proposals": ("score_thresh", "nms_thresh"),
    "onnx_nms": ("score_threshold", "iou_threshold"),
    "tvm_all_class_nms": ("score_threshold", "iou_threshold"),
    "yolo_nms": ("conf_thres", "iou_thres"),
}


def _run(device, name, requests):
    calls = [OPERATORS[name].prepare(map_arrays(device.upload, call), overrides=extra) for call, extra in requests]
    return [type(result)(*map(device.download, result)) for result in run_together(calls)[0]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_calls_of_any_sizes_and_options_merge(device, name, seed):
    sizes = np.random.default_rng(seed).permutation([0, 1, 20, 45, 70, 130]).tolist()
    calls = [random_call(name, 100 + seed, rows) for rows in sizes]
    for result, call in zip(_run(device, name, [(call, None) for call in calls]), calls, strict=True):
        assert_matches(result, expect(name, call).padded)


@pytest.mark.parametrize("name", THRESHOLDS)
def test_overridden_thresholds_act_as_the_operator_s_own(device, name):
    calls, values = [random_call(name, seed) for seed in range(4)], [(0.5, 0.2), (0.125, 0.8), (0.75, 0.5), (0.0, 0.4)]
    results = _run(device, name, [(call, Overrides(*pair)) for call, pair in zip(calls, values, strict=True)])
    for result, call, pair in zip(results, calls, values, strict=True):
        assert_matches(result, expect(name, call | dict(zip(THRESHOLDS[name], pair, strict=True))).padded)


@pytest.mark.parametrize("name", sorted(set(OPERATOR_NAMES) - {"bbox_transform", "get_valid_counts"}))
def test_max_detections_keeps_the_best_and_changes_no_shape(device, name):
    for seed in range(3):
        call, limits = random_call(name, seed, 40), [0, 1, 3, 10**12]
        whole, *limited = _run(device, name, [(call, Overrides(max_detections=limit)) for limit in [None, *limits]])
        for limit, result in zip(limits, limited, strict=True):
            for field, array in whole._asdict().items():
                expected = array.copy()
                if "num" in field:
                    expected = array.clip(0, min(limit, 2**30))
                else:
                    expected[:, limit:] = -1 if field == "detection_indices" else 0
                np.testing.assert_array_equal(getattr(result, field), expected, err_msg=field, strict=True)


@pytest.mark.parametrize(
    "overrides",
    [{"max_detections": -1}, {"max_detections": 2.0}, {"score_threshold": np.nan}, {"iou_threshold": "0.5"}],
    ids=str,
)
def test_a_bad_override_is_refused_by_name(overrides):
    OPERATORS["efficient_nms"].prepare(random_call("efficient_nms", 0), overrides=Overrides(max_detections=2))
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(overrides))}: expected"):
        OPERATORS["efficient_nms"].prepare(random_call("efficient_nms", 0), overrides=Overrides(**overrides))


def test_each_image_is_mapped_and_clipped_after_nms(device):
    call = {
        "boxes": np.stack([disjoint_boxes(2)] * 2),
        "scores": np.float32([[[0.9], [0.8]]] * 2),
        "max_output_boxes": 3,
    }
    transform, size = np.float32([[2, 3, -5, 1], [1, 1, 7, 7]]), np.float32([[80, 12], [5, 5]])
    extras = [{}, {"output_transform": transform}, {"output_transform": transform, "output_size": size}]
    plain, mapped, clipped = _run(device, "efficient_nms", [(call | each, None) for each in extras])
    assert plain.detection_boxes[0].tolist() == [[0, 0, 10, 10], [0, 20, 10, 30], [0, 0, 0, 0]]
    assert mapped.detection_boxes[0].tolist() == [[-5, 1, 15, 31], [-5, 61, 15, 91], [0, 0, 0, 0]]
    assert mapped.detection_boxes[1].tolist() == [[7, 7, 17, 17], [7, 27, 17, 37], [0, 0, 0, 0]]
    assert clipped.detection_boxes[0].tolist() == [[0, 1, 12, 31], [0, 61, 12, 80], [0, 0, 0, 0]]
    assert clipped.detection_boxes[1].tolist() == [[5, 5, 5, 5], [5, 5, 5, 5], [0, 0, 0, 0]]


def test_a_rotated_box_is_scaled_and_moved_but_not_clipped(device):
    call = {"boxes": np.float32([[10, 20, 4, 6, 30]]), "scores": np.ones(1, "f4"), "iou_threshold": 0.5}
    call |= {"unit": "degrees", "clockwise": False}
    call |= {"output_transform": np.float32([[2, 2, 1, -1]]), "output_size": np.float32([[5, 5]])}
    assert _run(device, "nms_rotated", [(call, None)])[0].detection_boxes.tolist() == [[[21, 39, 8, 12, 30]]]


@pytest.mark.parametrize(
    ("name", "values"), [("output_transform", [[1] * 4] * 2), ("output_size", [[1] * 4]), ("output_size", [[9, -1]])]
)
def test_a_bad_output_tensor_is_refused_by_name(name, values):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        OPERATORS["nms"].prepare(random_call("nms", 0) | {name: np.float32(values)})
