"""Getting arrays to the kernels: other libraries' arrays, host arrays, odd layouts, and failures."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import boxsieve
from boxsieve.cuda import spaces
from tests import emulator
from tests.cuda.comparison import assert_matches_cpu, assert_same_bits
from tests.cuda.workload_calls import crowd
from tests.emulator import download, upload

BOXES, SCORES = crowd(700)


class Foreign:
    """Speaks only DLPack, with the one keyword that Triton's tensors take."""

    def __init__(self, host_array, device=(2, 0)):
        self._array, self._device, self.streams = host_array, device, []

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self._array.__dlpack__()


@pytest.fixture(autouse=True)
def on_the_default_stream(monkeypatch):
    """An earlier test's model instance leaves the emulated device on its own."""
    for device_id in (0, 1):
        monkeypatch.setattr(emulator.device(device_id), "_stream", 0)


@pytest.fixture
def installed():
    with emulator.install():
        yield


def expected(boxes=BOXES, scores=SCORES):
    return np.asarray(boxsieve.nms(boxes, scores, 0.5))


def test_the_installed_emulator_is_the_gpu(installed):
    assert spaces.device_space(1) is emulator.space(1)


def test_a_foreign_array_is_read_in_place_on_the_default_stream(installed, emulated):
    boxes = Foreign(np.asfortranarray(BOXES))
    result = boxsieve.nms(boxes, Foreign(np.repeat(SCORES, 2)[1::2]), 0.5)
    assert_same_bits(download(result), expected())
    assert (boxes.streams, emulated.uploads) == ([1], 0)


@pytest.mark.parametrize("place", [Foreign, upload, lambda tensor: tensor], ids=["foreign", "own", "host"])
def test_bfloat16(installed, place):
    boxes = torch.tensor(BOXES).bfloat16().T.contiguous().T
    result = boxsieve.nms(place(boxes), upload(SCORES), 0.5)
    assert_same_bits(download(result), expected(boxes.float().numpy()))
    space = emulator.space()
    assert_same_bits(space.to_numpy(space.adopt(place(boxes))), boxes.float().numpy())


@pytest.mark.parametrize(
    "scores",
    [
        SCORES.tolist(),
        SCORES[::-1].copy()[::-1],
        SCORES.astype(">f4"),
        torch.tensor(SCORES, requires_grad=True),
        Foreign(SCORES, (3, 0)),
    ],
    ids=["list", "reversed", "byte-swapped", "torch", "pinned"],
)
def test_host_arrays_follow_the_others_to_the_gpu(cuda, scores):
    assert_same_bits(cuda.download(boxsieve.nms(cuda.upload(BOXES), scores, 0.5)), expected())


def test_empty_host_arrays_follow_too(cuda):
    assert boxsieve.nms(cuda.upload(BOXES[:0]), torch.zeros(0), 0.5).shape == (0,)


@pytest.mark.parametrize("scores", [SCORES > 0.5, SCORES.astype(str), SCORES.astype(object), SCORES.astype(np.uint8)])
def test_a_host_array_of_the_wrong_type_is_named(cuda, scores):
    with pytest.raises(TypeError, match="scores: expected an array of"):
        boxsieve.nms(cuda.upload(BOXES), scores, 0.5)


def test_an_adopted_array_stays_in_its_space(emulated):
    space = emulator.space()
    arrays = space.adopt(BOXES), space.adopt(SCORES)
    assert_same_bits(download(boxsieve.nms(*arrays, 0.5)), expected())
    assert emulated.uploads == 2


def test_results_are_on_the_gpu_of_the_inputs():
    assert boxsieve.nms(upload(BOXES, 1), SCORES, 0.5).__dlpack_device__() == (2, 1)


def test_arrays_on_two_gpus_are_refused():
    with pytest.raises(ValueError, match="some on GPU 0 and some on GPU 1"):
        boxsieve.nms(upload(BOXES), upload(SCORES, 1), 0.5)


def test_a_layout_that_no_view_expresses_is_copied_on_the_device(cuda, emulated):
    rng = np.random.default_rng(0)
    scores, deltas = np.float32(rng.random((2, 3, 9, 12))), np.float32(rng.normal(0, 0.2, (2, 12, 9, 12)))
    rest = np.float32([[99, 99], [80, 90]]), np.float32(np.tile([0, 0, 20, 20], (9, 11, 3, 1)))
    cropped = [cuda.upload(array)[..., 1:] for array in (scores, deltas)]
    result = boxsieve.generate_proposals(*cropped, *rest)
    assert_same_bits(
        tuple(map(cuda.download, result)), boxsieve.generate_proposals(scores[..., 1:], deltas[..., 1:], *rest)
    )
    assert cuda.name == "gpu" or emulated.launches[0].kernel == "copy_strided"


def test_strides_that_are_not_whole_items():
    records = np.zeros(len(SCORES), [("score", "f4"), ("flag", "u1")])
    records["score"] = SCORES
    assert_same_bits(download(boxsieve.nms(upload(BOXES), upload(records["score"]), 0.5)), expected())


@pytest.mark.parametrize("wrap", [Foreign, emulator.EmulatedArray], ids=["foreign", "own"])
def test_an_address_between_items_is_copied_first(installed, emulated, wrap):
    """A host processor forgives such loads, so the launches tell. The aligned call's plan must not be reused."""
    for offset in (0, 1, 2, 4):
        scores = np.ndarray(SCORES.shape, SCORES.dtype, np.empty(SCORES.nbytes + 4, np.uint8), offset)
        scores[:] = SCORES
        emulated.reset_counts()
        assert_same_bits(download(boxsieve.nms(upload(BOXES), wrap(scores), 0.5)), expected())
        assert (emulated.launches[0].kernel == "copy_strided") == (offset in (1, 2))


def test_a_foreign_array_is_exported_while_its_gpu_is_current(installed, monkeypatch):
    boxes = Foreign(BOXES, (2, 1))

    @contextlib.contextmanager
    def selected():
        boxes.streams.append("selected")
        yield
        boxes.streams.append("restored")

    monkeypatch.setattr(emulator.device(1), "selected", selected)
    boxsieve.nms(boxes, SCORES, 0.5)
    assert boxes.streams == ["selected", 1, "restored"]


def test_a_call_succeeds_after_one_ran_out_of_memory(emulated):
    emulated.memory_limit = 10**6
    with pytest.raises(MemoryError):
        boxsieve.nms(*map(upload, crowd(20_000)), 0.5)
    assert_same_bits(download(boxsieve.nms(upload(BOXES), upload(SCORES), 0.5)), expected())


def test_threads_that_share_a_plan_share_no_scratch(cuda):
    def run(seed):
        assert_matches_cpu(cuda, boxsieve.nms, *crowd(700, seed), 0.5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(24)))
