"""The `device` fixture runs one test body on the CPU engine, on the emulated CUDA kernels and on a real GPU."""

import pytest

from tests.devices import cpu_device, emulated_device, gpu_device

DEVICES = {"cpu": cpu_device, "emulated": emulated_device, "gpu": gpu_device}


@pytest.fixture(params=list(DEVICES))
def device(request):
    return DEVICES[request.param]()
