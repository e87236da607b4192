"""Element types, memory layouts and array libraries: none changes an answer."""

import numpy as np
import pytest
import torch

import boxsieve
from tests.ops.cases import FORMS, OPERATOR_NAMES, map_arrays, random_call
from tests.ops.layouts import LAYOUTS
from tests.ops.reference import expect
from tests.ops.reference.outputs import as_tuple, assert_matches

every_operator = pytest.mark.parametrize("name", OPERATOR_NAMES)


def _floats(convert, arguments):
    return map_arrays(lambda array: convert(array) if array.dtype.kind == "f" else array, arguments)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@every_operator
def test_other_float_types_are_computed_in_float32(device, name, dtype):
    for seed in range(3):
        call = _floats(lambda array: array.astype(dtype), random_call(name, seed))
        function = getattr(boxsieve, name)
        assert_matches(device.run(function, **call), device.run(function, **_floats(np.float32, call)))


def test_every_float16_value_is_read_exactly(device):
    data = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 64, 1024)
    data = np.concatenate([np.ones((1, 64, 2), np.float16), data], 2)
    np.testing.assert_array_equal(device.run(boxsieve.get_valid_counts, data).out_tensor, data.astype(np.float32))


@every_operator
def test_bfloat16_is_computed_in_float32(device, name):
    def upload(array):
        if array.dtype.kind != "f":
            return torch.from_numpy(array) if device.name == "cpu" else device.upload(array)
        tensor = torch.from_numpy(array).bfloat16()
        return device.upload(tensor) if device.name == "emulated" else tensor.to("cpu" if device.name == "cpu" else 0)

    call, function = random_call(name, 3, 20), getattr(boxsieve, name)
    rounded = _floats(lambda array: torch.from_numpy(array).bfloat16().float().numpy(), call)
    result = tuple(map(device.download, as_tuple(function(**map_arrays(upload, call)))))
    for actual, expected in zip(result, as_tuple(device.run(function, **rounded)), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_operator
def test_memory_layouts(device, name, layout):
    for seed in range(2):
        call = random_call(name, seed)
        result = device.run(getattr(boxsieve, name), **map_arrays(LAYOUTS[layout], call))
        assert_matches(result, expect(name, call).exact)


def test_broadcast_inputs(device):
    call = {"boxes": random_call("nms", 0, 30)["boxes"], "scores": np.float32([0.3, 0.9])}
    call = {"boxes": np.broadcast_to(call["boxes"], (2, 30, 4)), "scores": np.broadcast_to(call["scores"], (2, 30, 2))}
    assert_matches(device.run(boxsieve.efficient_nms, **call), expect("efficient_nms", call).exact)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "name", ["combined_nms", "get_valid_counts", "onnx_nms", "retinanet_nms", "tvm_nms", "yolo_nms"]
)
def test_a_batch_of_no_images(device, name, form):
    call = random_call(name, 0)
    result = device.run(getattr(FORMS[form], name), **map_arrays(lambda array: array[:0], call))
    for actual, expected in zip(as_tuple(result), getattr(expect(name, call), form), strict=True):
        assert actual.shape == (0, *expected.shape[1:])


def test_no_classes(device):
    boxes, scores = np.ones((2, 5, 4), np.float32), np.ones((2, 5, 0), np.float32)
    assert device.run(boxsieve.efficient_nms, boxes, scores).num_detections.tolist() == [[0], [0]]
    assert device.run(boxsieve.onnx_nms, boxes, scores.reshape(2, 0, 5), 5).shape == (0, 3)
    assert device.run(boxsieve.box_with_nms_limit, boxes[0, :, :1], boxes[0]).keeps_size.tolist() == [[0]]


@pytest.mark.parametrize("form", FORMS)
@every_operator
def test_torch_tensors_give_torch_tensors_without_gradients(name, form):
    call = random_call(name, 4)
    tensors = map_arrays(lambda array: torch.from_numpy(array).requires_grad_(array.dtype.kind == "f"), call)
    result = as_tuple(getattr(FORMS[form], name)(**tensors))
    for tensor, expected in zip(result, getattr(expect(name, call), form), strict=True):
        assert_matches(tensor.numpy(), expected)


@every_operator
def test_a_number_may_come_as_an_array_of_one(name):
    per_class = {"score_thresh", "conf_thres"} | ({"score_threshold"} if name == "efficient_nms" else set())
    for seed in range(6):
        call = random_call(name, seed)
        numbers = {key for key, value in call.items() if type(value) in (int, float)} - per_class
        result = getattr(boxsieve.padded, name)(**(call | {key: np.array([call[key]]) for key in numbers}))
        assert_matches(result, expect(name, call).padded)


def test_the_first_array_decides_the_library_of_the_result():
    boxes, scores = np.float32([[0, 0, 9, 9], [0, 0, 9, 8]]), torch.tensor([0.1, 0.2], requires_grad=True)
    assert_matches(boxsieve.nms(boxes, scores, 0.5), np.int64([1]))
    assert_matches(boxsieve.nms(torch.from_numpy(boxes), [0.1, 0.2], 0.5).numpy(), np.int64([1]))


def test_a_torch_view_that_is_negated_lazily_is_refused():
    scores = torch.complex(torch.zeros(2), torch.tensor([-0.1, -0.2])).conj().imag  # its memory holds the other sign
    with pytest.raises(TypeError, match=r"^scores: expected"):
        boxsieve.nms(torch.tensor([[0.0, 0, 9, 9]] * 2), scores, 0.5)


class _Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@every_operator
def test_a_foreign_dlpack_producer_on_the_host_gives_numpy(name):
    call = random_call(name, 5)
    assert_matches(getattr(boxsieve, name)(**map_arrays(_Foreign, call)), expect(name, call).exact)
