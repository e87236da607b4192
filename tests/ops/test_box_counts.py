"""Operators on a list of boxes share one plan among many box counts, and answer as if each had its own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision

import boxsieve
from boxsieve.bench import inputs
from boxsieve.ops import OPERATORS
from tests.ops.cases import disjoint_boxes, map_arrays, random_call
from tests.ops.layouts import LAYOUTS
from tests.ops.reference import expect
from tests.ops.reference.outputs import assert_matches

NAMES = ("nms", "batched_nms", "nms_rotated")


def _first(count, call):
    """The rows beyond stay in memory, where an engine that read too many would find them."""
    return map_arrays(lambda array: array[:count], call)


def _check(device, name, call):
    assert_matches(device.run(getattr(boxsieve, name), **call), expect(name, call).exact)


@pytest.mark.parametrize("name", NAMES)
def test_counts_share_a_plan_unless_the_result_is_padded(name):
    call, prepare = random_call(name, 0, 200), OPERATORS[name].prepare
    assert len({prepare(_first(count, call), padded=False).plan for count in range(2, 200)}) == 1
    for count in (5, 6):
        assert getattr(boxsieve.padded, name)(**_first(count, call)).detection_indices.shape == (1, count)


@pytest.mark.parametrize("name", NAMES)
def test_counts_that_rise_and_fall_across_plans(device, name):
    call = random_call(name, 1, 600)
    for count in (40, 2, 256, 0, 257, 1, 513, 3, 600):
        _check(device, name, _first(count, call))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_strides_at_other_counts(device, layout):
    call = random_call("batched_nms", 2, 50)
    for count in (30, 50, 1, 9):
        _check(device, "batched_nms", _first(count, call))
        _check(device, "batched_nms", map_arrays(LAYOUTS[layout], _first(count, call)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_of_other_types_counts_and_thresholds(dtype):
    boxes, scores = torch.from_numpy(inputs.box_list(1, 0, 100)["boxes"]).to(dtype), torch.arange(100).to(dtype)
    for count, threshold in ((100, 0.5), (35, 0.5), (36, 0.1), (35, 0.9), (0, 0.5), (99, 0.1)):
        expected = torchvision.ops.nms(boxes[:count].float(), scores[:count].float(), threshold)
        torch.testing.assert_close(boxsieve.nms(boxes[:count], scores[:count], threshold), expected)


@pytest.mark.parametrize(
    ("boxes", "scores", "idxs", "message"),
    [
        ((9, 4), (8,), (9,), r"scores: expected shape \[R\] with R=9, got \[8\]"),
        ((9, 4), (9,), (10,), r"idxs: expected shape \[R\] with R=9, got \[10\]"),
        ((9, 5), (9,), (9,), r"boxes: expected shape \[R,4\], got \[9,5\]"),
        ((9, 4), (9, 1), (9,), r"scores: expected shape \[R\] with R=9, got \[9,1\]"),
        ((9, 4), (), (9,), r"scores: expected shape \[R\] with R=9, got \[\]"),
    ],
)
def test_a_bad_shape_after_a_good_call_is_refused_by_its_own_sizes(device, boxes, scores, idxs, message):
    def call(*shapes):  # cut from one array, so that strides do not tell the calls apart
        arrays = [np.ones((16, 8), np.float32)[(*map(slice, shape), *[0] * (2 - len(shape)), ...)] for shape in shapes]
        return device.run(boxsieve.batched_nms, *arrays, 0.5)

    assert len(call((7, 4), (7,), (7,))) == 7
    with pytest.raises(ValueError, match=f"^{message}$"):
        call(boxes, scores, idxs)


def test_threads_with_different_counts_share_a_plan():
    boxes, scores, counts = disjoint_boxes(250), np.arange(250, dtype=np.float32), [*range(2, 250)] * 4
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda count: boxsieve.nms(boxes[:count], scores[:count], 0.5).tolist(), counts)
    assert list(answers) == [list(reversed(range(count))) for count in counts]
