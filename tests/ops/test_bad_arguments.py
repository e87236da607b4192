"""A bad argument raises `ValueError` or `TypeError` that names it. Nothing crashes."""

import inspect
import re

import numpy as np
import pytest
import torch

import boxsieve
from boxsieve import padded
from tests.ops.cases import FORMS, OPERATOR_NAMES, disjoint_boxes, random_call
from tests.ops.fuzzing import damaged_call
from tests.ops.reference.outputs import as_tuple


def ones(*shape):
    return np.ones(shape, np.float32)


_HEAD = {"scores": ones(1, 2, 3, 4), "bbox_deltas": ones(1, 8, 3, 4)}
VALID = {
    "nms": {"boxes": ones(3, 4), "scores": ones(3), "iou_threshold": 0.5},
    "efficient_nms": {"boxes": ones(1, 3, 4), "scores": ones(1, 3, 2)},
    "yolo_nms": {"prediction": ones(1, 6, 3)},
    "onnx_nms": {"boxes": ones(1, 3, 4), "scores": ones(1, 2, 3)},
    "box_with_nms_limit": {"scores": ones(3, 2), "boxes": ones(3, 8)},
    "generate_proposals": _HEAD | {"im_shape": ones(1, 2), "anchors": ones(3, 4, 2, 4)},
    "caffe2_generate_proposals": _HEAD | {"im_info": ones(1, 3), "anchors": ones(2, 4)},
    "bbox_transform": {"rois": ones(2, 5), "deltas": ones(2, 8), "im_info": ones(2, 3)},
    "tvm_nms": {"data": ones(1, 3, 6), "valid_count": np.int32([3]), "indices": np.int32([[0, 1, 2]])},
}
REFUSED = [
    ("nms", "boxes", None, TypeError, "an array, got None"),
    ("nms", "boxes", ones(3, 5), ValueError, "shape [R,4], got [3,5]"),
    ("nms", "boxes", np.ones((3, 4), np.int32), TypeError, "floating-point values, got int32"),
    ("nms", "scores", ones(4), ValueError, "shape [R] with R=3, got [4]"),
    ("nms", "scores", np.ones(3, np.complex64), TypeError, "got complex64"),
    ("nms", "iou_threshold", np.nan, ValueError, "a number, got nan"),
    ("nms", "iou_threshold", "0.5", TypeError, "a number, got '0.5'"),
    ("nms", "metric", "IOS", ValueError, "'iou' or 'ios', got 'IOS'"),
    ("efficient_nms", "score_threshold", [0.1] * 3, ValueError, "2 numbers, got 3 values"),
    ("efficient_nms", "background_class", 2, ValueError, "from -1 to 1, got 2"),
    ("efficient_nms", "max_output_boxes", 0, ValueError, "got 0"),
    ("efficient_nms", "max_output_boxes", 2**40, ValueError, "got 1099511627776"),
    ("efficient_nms", "class_agnostic", "false", TypeError, "True or False, got 'false'"),
    ("yolo_nms", "prediction", ones(1, 4, 3), ValueError, "at least one class"),
    ("yolo_nms", "classes", [2], ValueError, "from 0 to 1, got 2"),
    ("yolo_nms", "rotated", "yes", TypeError, "True or False, got 'yes'"),
    ("yolo_nms", "max_det", 3.0, TypeError, "an integer, got 3.0"),
    ("onnx_nms", "iou_threshold", 1.5, ValueError, "from 0 to 1, got 1.5"),
    *(
        ("box_with_nms_limit", "batch_splits", np.float32(splits), ValueError, "add up to the 3 rows")
        for splits in ([2, 2], [4, -1], [1.5, 1.5], [np.nan, 3], [np.inf, -np.inf], [])
    ),
    ("box_with_nms_limit", "num_rois", np.int32([4]), ValueError, "from 0 to 3, got 4"),
    ("box_with_nms_limit", "soft_nms_method", "cubic", ValueError, "'linear' or 'gaussian', got 'cubic'"),
    *(
        ("generate_proposals", "im_shape", np.float32([[10, width]]), ValueError, "finite height and width")
        for width in (-1, np.nan, np.inf)
    ),
    ("generate_proposals", "bbox_deltas", ones(1, 8, 4, 3), ValueError, "A=2, H=3, W=4, got [1,8,4,3]"),
    ("caffe2_generate_proposals", "im_info", np.float32([[9, 9, 0]]), ValueError, "scale above 0"),
    ("caffe2_generate_proposals", "spatial_scale", 0, ValueError, "above 0, got 0"),
    ("bbox_transform", "rois", ones(2, 5) * 2, ValueError, "image indices from 0 to 1"),
    ("bbox_transform", "weights", [1, 1, 0, 1], ValueError, "above 0, got 0"),
    ("tvm_nms", "coord_start", 3, ValueError, "from 0 to 2, got 3"),
]


@pytest.mark.parametrize(
    ("name", "argument", "value", "error", "detail"), REFUSED, ids=[f"{n}-{a}" for n, a, *_ in REFUSED]
)
def test_the_error_says_what_was_expected_and_what_came(device, name, argument, value, error, detail):
    if (name, argument) == ("bbox_transform", "rois") and device.name != "cpu":
        pytest.skip("values on a GPU are checked only where the call waits anyway")
    device.run(getattr(boxsieve, name), **VALID[name])
    with pytest.raises(error, match=f"^{argument}: expected .*{re.escape(detail)}"):
        device.run(getattr(boxsieve, name), **(VALID[name] | {argument: value}))


@pytest.mark.parametrize(("count", "clamped"), [(4, 3), (2**31 - 1, 3), (-1, 0)])
def test_a_count_beyond_the_tensor_is_refused_on_the_host_and_clamped_on_a_gpu(device, count, clamped):
    arguments = ones(1, 3, 2), np.tile(disjoint_boxes(3), 2)[None]
    if device.name == "cpu":
        with pytest.raises(ValueError, match=r"^num_rois: expected whole numbers from 0 to 3"):
            padded.box_with_nms_limit(*arguments, num_rois=np.int32([count]))
    else:
        found = device.run(padded.box_with_nms_limit, *arguments, num_rois=np.int32([count]))
        assert found.num_detections.item() == clamped


@pytest.mark.parametrize("first", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    "scores",
    ["scores", [[1.0], [2.0, 3.0]], {}, torch.ones(3, device="meta"), torch.ones(3).to_sparse(), torch.ones(3).bool()],
    ids=["text", "ragged", "dict", "meta", "sparse", "bool"],
)
def test_what_cannot_be_read_as_an_array_is_named(first, scores):
    with pytest.raises((TypeError, ValueError), match=r"^scores: "):
        boxsieve.nms(first(ones(3, 4)), scores, 0.5)


def test_a_type_that_numpy_cannot_take_through_dlpack_is_named():
    with pytest.raises(TypeError, match=r"^scores: "):
        boxsieve.nms(ones(3, 4), torch.ones(3).bfloat16(), 0.5)


@pytest.mark.parametrize(
    "extra",
    [{"threshold": 0.5}, {"output_size": ones(1, 2)}, {"boxes": ones(3, 4)}],
    ids=lambda extra: next(iter(extra)),
)
def test_an_unknown_or_repeated_keyword_is_named(extra):
    with pytest.raises(TypeError, match=next(iter(extra))):
        boxsieve.nms(ones(3, 4), ones(3), 0.5, **extra)


def test_inputs_too_large_to_index_are_refused_before_any_copy():
    boxes, scores = np.broadcast_to(ones(4), (1, 2**20, 4)), np.broadcast_to(ones(1), (1, 2**20, 2**11))
    with pytest.raises(ValueError, match="boxes times classes per image: expected at most"):
        boxsieve.efficient_nms(boxes, scores)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_damaged_calls_are_answered_or_refused_by_name(device, name, form):
    function, outcomes = getattr(FORMS[form], name), set()
    named = re.compile(rf"({'|'.join(inspect.signature(function).parameters)})(\[\d+\])?: ")
    before = device.run(function, **random_call(name, 0))
    for seed in range(150 if device.name == "cpu" else 50):
        try:
            device.run(function, **damaged_call(name, seed, host_only=device.name == "cpu"))
            outcomes.add("answered")
        except (TypeError, ValueError) as error:
            assert named.match(str(error)), f"seed {seed}: {error}"
            outcomes.add("refused")
    assert outcomes == {"answered", "refused"}
    np.testing.assert_equal(as_tuple(device.run(function, **random_call(name, 0))), as_tuple(before))
