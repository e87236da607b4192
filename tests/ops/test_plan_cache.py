"""A reused plan never gives the answer, or the verdict, of an earlier call."""

import numpy as np
import pytest

import boxsieve
from tests.ops.cases import FORMS, OPERATOR_NAMES, disjoint_boxes, map_arrays, random_call
from tests.ops.layouts import LAYOUTS
from tests.ops.reference import expect
from tests.ops.reference.outputs import assert_matches


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_the_same_call_with_other_strides_and_argument_orders(device, name):
    call = random_call(name, 6, 24)
    expected = expect(name, call)
    for variant in (call, map_arrays(LAYOUTS["reversed"], call), dict(reversed(call.items())), call):
        for form, module in FORMS.items():
            assert_matches(device.run(getattr(module, name), **variant), getattr(expected, form))


def test_new_values_and_types_of_the_same_shape(device):
    scores = np.zeros(2, np.float32)
    for values in ([1, 2], [2, 1]):
        scores[:] = values
        for array in (scores, scores.astype(np.float16), scores.astype(np.float64)):
            assert device.run(boxsieve.nms, disjoint_boxes(2), array, 0.5)[0] == np.argmax(values)


@pytest.mark.parametrize("container", [list, np.array])
def test_thresholds_changed_in_place(device, container):
    boxes, scores = device.upload(disjoint_boxes(1)[None]), device.upload(np.float32([[[0.5, 0.6]]]))
    thresholds = container([0.1, 0.1])
    for thresholds[1], best in ((0.1, 1), (0.9, 0), (0.1, 1)):
        found = boxsieve.efficient_nms(boxes, scores, score_threshold=thresholds)
        assert device.download(found.detection_classes)[0, 0] == best


def test_more_plans_than_the_cache_holds():
    boxes, scores = disjoint_boxes(300)[None], np.linspace(0.5, 1, 300, dtype=np.float32)[None, :, None]
    for rank in [*range(300), *range(300)]:
        found = boxsieve.efficient_nms(boxes, scores, score_threshold=[scores[0, rank, 0]], max_output_boxes=300)
        assert found.num_detections.item() == 300 - rank


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("max_det", 1, 1.0), ("max_det", 1, True), ("max_det", np.int64(1), np.float32(1)), ("classes", [1], [1.0])],
)
def test_an_equal_value_of_a_wrong_type_is_still_refused(name, good, bad):
    prediction = np.ones((1, 6, 3), np.float32)
    boxsieve.yolo_nms(prediction, **{name: good})
    with pytest.raises(TypeError, match=f"^{name}: expected an integer"):
        boxsieve.yolo_nms(prediction, **{name: bad})


def test_a_result_is_not_overwritten_by_the_next_call(device):
    boxes = device.upload(disjoint_boxes(2))
    results = [boxsieve.padded.nms(boxes, device.upload(np.float32(scores)), 0.5) for scores in ([1, 2], [2, 1])]
    assert [device.download(result.detection_indices).tolist() for result in results] == [[[1, 0]], [[0, 1]]]
