"""What `Gpu` passes to CuPy's driver bindings, with the emulator in the driver's place."""

import contextlib
import ctypes
from types import SimpleNamespace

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

    def __init__(self):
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

    def launchKernel(self, function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, parameters, extra):
        assert (self.current, stream, grid_z, y, z, shared_bytes, extra) == (GPU, STREAM, 1, 1, 1, 0, 0)
        name, first_parameter = KERNEL_NAMES[function], ctypes.c_void_p.from_address(parameters).value
        argument = ctypes.string_at(first_parameter, SET_UP.size if name == "set_up" else WORK.size)
        EmulatedDevice().launch([(name, grid_x, grid_y, x, argument)])


@pytest.mark.parametrize("capturing", [False, True])
def test_launches_reach_the_gpu_and_stream_and_a_graph_keeps_its_scratch(monkeypatch, capturing):
    driver, device = Driver(), EmulatedDevice(GPU)
    for name in ("cuda", "driver", "runtime"):
        monkeypatch.setattr(gpu, name, driver)
    monkeypatch.setattr(gpu, "cached_cubin", lambda architecture: b"")
    opened, driver.capturing = gpu.Gpu(GPU), capturing
    device.launch = lambda launches, *needed: opened.launch(launches, STREAM, needed)
    arguments = dict(zip(("boxes", "scores"), crowd(700), strict=True), iou_threshold=0.5)

    result = run_alone(ops.torchvision.nms.prepare(arguments, space=CudaSpace(device)))

    assert_same_bits(tuple(map(download, result)), run_alone(ops.torchvision.nms.prepare(arguments)))
    assert driver.current == 0
    assert len(opened._held_by_graphs) == capturing
