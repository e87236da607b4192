"""What `Gpu` passes to CuPy's driver bindings, with the emulator in the driver's place."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from boxsieve import ops
from boxsieve.cuda import gpu
from boxsieve.cuda.schedule import KERNEL_NAMES, SET_UP, WORK
from boxsieve.cuda.spaces import CudaSpace
from boxsieve.ops.operator import run_alone
from tests.cuda.comparison import assert_same_bits
from tests.cuda.workload_calls import crowd
from tests.emulator import download
from tests.emulator.device import EmulatedDevice

GPU, STREAM = 1, 0x5EED


class Driver:
    """Stands in for `cupy.cuda`, its `driver` and its `runtime`."""

    memcpyHostToDevice = 1

    def __init__(self):
        self.pending = []
        self.current, self.capturing, self.compute_capability = 0, False, "90"
        self.Module = lambda: self
        self.Device = lambda index: contextlib.nullcontext(self)

    def load(self, cubin):
        pass

    def get_function(self, name):
        return SimpleNamespace(ptr=KERNEL_NAMES.index(name))

    def getDevice(self):
        return self.current

    def setDevice(self, index):
        self.current = index

    def streamIsCapturing(self, stream):
        return self.capturing

    def Memory(self, size):
        memory = np.zeros(size, np.uint8)
        return SimpleNamespace(ptr=memory.ctypes.data, memory=memory)

    def memcpyAsync(self, target, source, size, kind, stream):
        assert (kind, stream) == (self.memcpyHostToDevice, STREAM)
        self.pending.append((target, source, size))

    def streamSynchronize(self, stream):
        while self.pending:
            ctypes.memmove(*self.pending.pop(0))

    def launchKernel(self, function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, parameters, extra):
        assert (self.current, stream, grid_z, y, z, shared_bytes, extra) == (GPU, STREAM, 1, 1, 1, 0, 0)
        name, first_parameter = KERNEL_NAMES[function], ctypes.c_void_p.from_address(parameters).value
        argument = ctypes.string_at(first_parameter, SET_UP.size if name == "set_up" else WORK.size)
        EmulatedDevice().launch([(name, grid_x, grid_y, x, argument)])


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in ("cuda", "driver", "runtime"):
        monkeypatch.setattr(gpu, name, driver)
    monkeypatch.setattr(gpu, "cached_cubin", lambda architecture: b"")
    return driver


def test_stored_bytes_have_arrived_on_return(driver):
    data = np.arange(9, dtype=np.uint8)
    _owner, address = gpu.Gpu(GPU).store(data, STREAM)
    assert ctypes.string_at(address, data.size) == data.tobytes()


def test_a_copy_from_the_host_is_refused_during_a_capture(driver):
    driver.capturing = True
    with pytest.raises(ValueError, match="cannot capture an upload"):
        gpu.Gpu(GPU).store(np.zeros(4, np.uint8), STREAM)


@pytest.mark.parametrize("capturing", [False, True])
def test_launches_reach_the_gpu_and_stream_and_a_graph_keeps_its_scratch(driver, capturing):
    device = EmulatedDevice(GPU)
    opened, driver.capturing = gpu.Gpu(GPU), capturing
    device.launch = lambda launches, *needed: opened.launch(launches, STREAM, needed)
    arguments = dict(zip(("boxes", "scores"), crowd(700), strict=True), iou_threshold=0.5)

    result = run_alone(ops.torchvision.nms.prepare(arguments, space=CudaSpace(device)))

    assert_same_bits(tuple(map(download, result)), run_alone(ops.torchvision.nms.prepare(arguments)))
    assert driver.current == 0
    assert len(opened._held_by_graphs) == capturing
