"""What only a real GPU can show: CuPy's and torch's streams, allocators and graphs."""

import numpy as np
import pytest
import torch

import boxsieve
from boxsieve import padded
from boxsieve.cuda.spaces import device_space
from tests.cuda.comparison import assert_same_bits
from tests.cuda.workload_calls import WORKLOADS, crowd, workload
from tests.devices import gpu_device
from tests.ops.cases import map_arrays

BOXES, SCORES = crowd(3000)
_LONG_KERNEL = 2 * 10**9  # clock cycles


@pytest.fixture
def cupy():
    gpu_device()
    return pytest.importorskip("cupy")


@pytest.fixture
def torch_cuda(cupy):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")


def on_host(result):
    return tuple(array.cpu().numpy() if isinstance(array, torch.Tensor) else array.get() for array in result)


def to_torch(array):
    return torch.tensor(array, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_in_gives_torch_out(torch_cuda, dtype):
    boxes, scores = torch.tensor(BOXES).to(dtype), torch.tensor(SCORES).to(dtype)
    result = boxsieve.nms(boxes.cuda().requires_grad_(), scores.cuda(), 0.5)
    assert result.is_cuda
    assert torch.equal(result.cpu(), boxsieve.nms(boxes, scores, 0.5))


def test_the_first_array_sets_the_kind_of_the_result(cupy, torch_cuda):
    scores = torch.tensor(SCORES).bfloat16()
    expected = boxsieve.nms(BOXES, scores.float().numpy(), 0.5)
    assert_same_bits(boxsieve.nms(cupy.asarray(BOXES), scores.cuda(), 0.5).get(), expected)
    assert_same_bits(boxsieve.nms(to_torch(BOXES), cupy.asarray(scores.float().numpy()), 0.5).cpu().numpy(), expected)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_padded_call_queues_behind_the_current_stream_without_waiting(cupy, torch_cuda, library):
    stream, source, boxes = torch.cuda.Stream(), to_torch(BOXES), to_torch(np.zeros_like(BOXES))
    given = boxes if library == "torch" else cupy.asarray(boxes)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        padded.nms(given, SCORES, 0.5)  # fills the memory pools, whose growth may wait
        stream.synchronize()
        torch.cuda._sleep(_LONG_KERNEL)
        boxes.copy_(source)
        result = padded.nms(given, SCORES, 0.5)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(on_host(result), padded.nms(BOXES, SCORES, 0.5))


def test_a_pinned_host_array_may_change_as_soon_as_the_call_returns(cupy, torch_cuda):
    boxes, scores = cupy.asarray(BOXES), torch.tensor(SCORES).pin_memory()
    padded.nms(boxes, scores, 0.5)
    torch.cuda._sleep(_LONG_KERNEL)
    result = padded.nms(boxes, scores, 0.5)
    scores.zero_()
    assert_same_bits(on_host(result), padded.nms(BOXES, SCORES, 0.5))


def test_an_address_between_items(cupy):
    scores = cupy.asarray(np.frombuffer(b"\0" + SCORES.tobytes(), np.uint8))
    shifted = cupy.ndarray(SCORES.shape, SCORES.dtype, scores.data + 1)
    assert_same_bits(on_host(padded.nms(BOXES, shifted, 0.5)), padded.nms(BOXES, SCORES, 0.5))


def test_a_capture_refuses_a_host_array(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        boxes = cupy.asarray(BOXES)
        padded.nms(boxes, SCORES, 0.5)
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="scores: a CUDA graph cannot capture an upload"):
                padded.nms(boxes, SCORES, 0.5)
        finally:
            stream.end_capture()


def test_streams_run_side_by_side(cupy):
    inputs, results = [crowd(5000, seed) for seed in range(8)], []
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    for stream, arrays in zip(streams, inputs, strict=True):
        with stream:
            results.append(padded.nms(*map(cupy.asarray, arrays), 0.5))
    cupy.cuda.Device().synchronize()
    for result, arrays in zip(results, inputs, strict=True):
        assert_same_bits(on_host(result), padded.nms(*arrays, 0.5))


def with_other_scores(arguments):
    key = "scores" if "scores" in arguments else "prediction"
    return key, map_arrays(lambda array: np.ascontiguousarray(array[..., ::-1]), {key: arguments[key]})[key]


def as_list(value):
    return value if isinstance(value, list) else [value]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_cupy_graph_replays_on_new_values(cupy, name):
    operator, arguments = workload(name)
    function, (key, changed) = getattr(padded, operator), with_other_scores(arguments)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        placed = map_arrays(cupy.asarray, arguments)
        function(**placed)
        stream.begin_capture()
        result = function(**placed)
        graph = stream.end_capture()
        for target, values in zip(as_list(placed[key]), as_list(changed), strict=True):
            target.set(values)
        bystander = cupy.asarray(np.ones(2**18, np.uint8))  # would lie in the graph's scratch, were that freed
        graph.launch(stream)
        assert_same_bits(on_host(result), function(**arguments | {key: changed}))
        assert bystander.get().all()


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_torch_graph_replays_on_new_values(torch_cuda, name):
    operator, arguments = workload(name)
    function, (key, changed) = getattr(padded, operator), with_other_scores(arguments)
    placed, graph = map_arrays(to_torch, arguments), torch.cuda.CUDAGraph()
    function(**placed)
    with torch.cuda.graph(graph):
        result = function(**placed)
    for target, values in zip(as_list(placed[key]), as_list(changed), strict=True):
        target.copy_(torch.tensor(values))
    graph.replay()
    assert_same_bits(on_host(result), function(**arguments | {key: changed}))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_call_succeeds_after_one_ran_out_of_memory(cupy, torch_cuda, library):
    upload = to_torch if library == "torch" else cupy.asarray
    boxes, scores = upload(np.tile(BOXES, (64, 1, 1))), upload(np.tile(SCORES[:, None], (64, 1, 1)))
    with pytest.raises(MemoryError):
        padded.efficient_nms(boxes, scores, max_output_boxes=2**30)  # a terabyte of boxes
    assert_same_bits(on_host(padded.nms(boxes[0], SCORES, 0.5)), padded.nms(BOXES, SCORES, 0.5))


def test_a_second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    with cupy.cuda.Device(1):
        boxes = cupy.asarray(BOXES)
    result = padded.nms(boxes, SCORES, 0.5)
    assert (result.detection_boxes.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert_same_bits(on_host(result), padded.nms(BOXES, SCORES, 0.5))
    with pytest.raises(ValueError, match="one GPU"):
        padded.nms(boxes, device_space(0).adopt(SCORES), 0.5)
