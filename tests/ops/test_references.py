"""Every operator, in its exact and its padded form, against the plain references."""

import functools

import numpy as np
import pytest

from boxsieve.bench import workloads
from tests.ops.cases import FORMS, OPERATOR_NAMES, random_call
from tests.ops.reference import expect
from tests.ops.reference.outputs import assert_matches

BOUNDARIES = [8, 32, 64, 256, 1024, 4096]


def check(device, name, arguments, expected=None):
    expected = expected or expect(name, arguments)
    for form, module in FORMS.items():
        assert_matches(device.run(getattr(module, name), **arguments), getattr(expected, form))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_random_options(device, name, seed):
    check(device, name, random_call(name, seed))


@pytest.mark.parametrize("rows", [0, 1] + [boundary + step for boundary in BOUNDARIES for step in (-1, 0, 1)])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_sizes_around_powers_of_two(device, name, rows):
    check(device, name, random_call(name, 0, rows))


def _dense_as_yolo(**options):
    boxes, scores = workloads.dense().values()
    rows = np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2], scores], 2)
    return {"prediction": np.ascontiguousarray(rows.transpose(0, 2, 1)), **options}


def _class_major(workload, **options):
    return {
        "boxes": workload["boxes"],
        "scores": np.ascontiguousarray(workload["scores"].transpose(0, 2, 1)),
        **options,
    }


def _crowd():
    return {name: array[0].squeeze() for name, array in workloads.crowd().items()} | {"iou_threshold": 0.5}


FULL_SIZE = {
    "rpn": ("generate_proposals", lambda: workloads.rpn(2) | {"nms_thresh": 0.7}),
    "rpn_adaptive": (
        "generate_proposals",
        lambda: workloads.rpn(seed=1) | {"nms_thresh": 0.8, "eta": 0.999, "pixel_offset": True},
    ),
    "roi_head": ("box_with_nms_limit", lambda: workloads.roi_head(2) | {"nms": 0.5}),
    "roi_head_soft": ("box_with_nms_limit", lambda: workloads.roi_head(seed=1) | {"soft_nms_enabled": True}),
    "dense": ("efficient_nms", lambda: workloads.dense() | {"score_threshold": 0.001, "max_output_boxes": 300}),
    "dense_yolo": ("yolo_nms", _dense_as_yolo),
    "dense_onnx": (
        "onnx_nms",
        lambda: _class_major(
            workloads.dense(), max_output_boxes_per_class=100, iou_threshold=0.5, score_threshold=1e-3
        ),
    ),
    "crowd": ("nms", _crowd),
}


@functools.cache
def _full_size(workload):
    name, make = FULL_SIZE[workload]
    arguments = make()
    return name, arguments, expect(name, arguments)


@pytest.mark.parametrize("workload", FULL_SIZE)
def test_benchmark_workloads(device, workload):
    check(device, *_full_size(workload))
