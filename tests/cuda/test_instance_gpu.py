"""The device calls that only a model instance makes. They use no CuPy kernel, which would need CUDA's headers."""

import itertools
import threading

import numpy as np
import pytest

from boxsieve.steps.instance_gpu import InstanceGpu
from tests import emulator
from tests.devices import gpu_device

VALUES = np.random.default_rng(0).integers(256, size=100_003, dtype=np.uint8)
PATIENCE = 20  # seconds; reached only if a call waits that must not


@pytest.fixture
def instance(cuda):
    if cuda.name == "gpu":
        yield InstanceGpu(0)
    else:
        with emulator.install():
            yield InstanceGpu(1)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(3, 5, 7), (0, 4)])
def test_a_new_array_is_packed_and_aligned_for_a_plan(instance, shape, dtype):
    array, address = instance.device.new_array(shape, np.dtype(dtype))
    values = VALUES[: np.prod(shape)].astype(dtype).reshape(shape)

    instance.device.copy(address, values.ctypes.data, values.nbytes, values)
    fetched = instance.fetch(array)
    instance.device.synchronize()

    assert address % 256 == 0
    np.testing.assert_array_equal(fetched, values, strict=True)


def test_host_and_device_parts_are_joined_and_outlive_their_names(instance):
    on_device = instance.packed(instance.space.adopt(VALUES[:1001]))

    _owner, address = instance.join([on_device, VALUES[1001:].copy()])
    del on_device
    fetches = [instance.device.fetch(address + start, 5000) for start in (0, 95_003)]
    instance.device.synchronize()

    np.testing.assert_array_equal(fetches, [VALUES[:5000], VALUES[95_003:]])


def test_a_strided_array_is_fetched_in_order(instance):
    values = VALUES[:6000].astype(np.float32).reshape(60, 100)
    array, address = instance.device.new_array(values.shape, values.dtype)
    instance.device.copy(address, values.ctypes.data, values.nbytes, values)

    fetched = instance.fetch(array[5:50:2, 1::3])
    instance.device.synchronize()

    np.testing.assert_array_equal(fetched, values[5:50:2, 1::3])


@pytest.mark.parametrize("count", [2, 300])
def test_arrays_of_any_kind_go_there_and_back_together(instance, count):
    kinds = [("uint8", (3,)), ("int64", (2, 5)), ("float16", (7, 1)), ("float32", (0, 4)), ("float32", (100_000,))]
    arrays = [
        np.resize(VALUES[index:], shape).astype(dtype)
        for index, (dtype, shape) in zip(range(count), itertools.chain(kinds, itertools.cycle(kinds[:4])), strict=False)
    ]

    fetched = instance.fetch_all([*instance.send_all(arrays), VALUES])
    instance.device.synchronize()

    for result, array in zip(fetched, [*arrays, VALUES], strict=True):
        np.testing.assert_array_equal(result, array, strict=True)


def test_marks_time_the_stream(instance):
    start = instance.mark()
    instance.send_all([VALUES])
    end = instance.mark()
    instance.device.synchronize()

    assert instance.seconds_between(start, end) > 0


def test_on_a_gpu_the_own_stream_is_current_and_is_not_the_default_one():
    gpu_device()
    import cupy

    device, stream = InstanceGpu(0).device, cupy.cuda.get_current_stream()

    assert device.stream() == stream.ptr != 0


def test_on_a_gpu_copy_and_fetch_queue_without_waiting():
    gpu_device()
    import cupy

    instance, may_go_on = InstanceGpu(0), threading.Event()
    device, stream = instance.device, cupy.cuda.get_current_stream()
    (_source, source), (_target, target) = instance.join([VALUES]), instance.join([np.zeros_like(VALUES)])
    device.fetch(target, VALUES.size)  # fills the pinned pool, whose growth may wait
    device.synchronize()

    stream.launch_host_func(may_go_on.wait, PATIENCE)
    device.copy(target, source, VALUES.size, None)
    fetched = device.fetch(target, VALUES.size)
    was_done = stream.done
    may_go_on.set()
    device.synchronize()

    assert not was_done
    np.testing.assert_array_equal(fetched, VALUES)
