import os
import sys

import pytest

from boxsieve.tensorrt.driver import has_gpu
from tests import emulator
from tests.devices import emulated_device, gpu_device


@pytest.fixture(params=["emulated", "gpu"])
def cuda(request):
    """As `device`, without the CPU engine, which these tests compare against."""
    return emulated_device() if request.param == "emulated" else gpu_device()


@pytest.fixture
def emulated():
    """The emulated device, with its counts at zero and its settings restored afterwards."""
    device = emulator.device()
    settings = device.seed, device.memory_limit
    device.reset_counts()
    yield device
    device.seed, device.memory_limit = settings


@pytest.fixture(autouse=True)
def _back_on_the_default_stream():
    """A model instance makes its own stream the thread's current one, for good."""
    yield
    if "boxsieve.cuda.cupy_device" in sys.modules and has_gpu():
        sys.modules["cupy"].cuda.Stream.null.use()


@pytest.fixture(scope="package", autouse=True)
def _allocations_of_their_own():
    """compute-sanitizer cannot see the ends of a block that comes from a memory pool."""
    if "BOXSIEVE_TEST_WITHOUT_POOL" in os.environ:
        pytest.importorskip("cupy").cuda.set_allocator(None)
