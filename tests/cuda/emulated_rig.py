"""The serving benchmark's rig without a GPU: torch on the emulated device's memory, behind a real Triton."""

import contextlib
import ctypes
import math
import shutil
from pathlib import Path

import numpy as np
import torch

from boxsieve.bench.gpu_rig import STAND_IN, SYSTEM_MEMORY, GpuRig, serve_plans_with
from boxsieve.bench.shared_memory import in_host_memory
from boxsieve.bench.torch_network import TorchPlan
from tests.emulator.device import OWN_STREAM

_MODEL = Path(__file__).with_name("emulated_torch_model.py")


class HostTorchPlan(TorchPlan):
    device = "cpu"

    def on_stream(self, stream):
        assert stream == OWN_STREAM
        return contextlib.nullcontext()

    def view(self, address, shape):
        values = (ctypes.c_float * math.prod(shape)).from_address(address)
        return torch.from_numpy(np.ctypeslib.as_array(values)).view(shape)


def _serve_without_a_gpu(repository):
    serve_plans_with(_MODEL, repository)
    for config in repository.glob("*/config.pbtxt"):  # with one instance each, to spare the time of importing torch
        config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU").replace("count: 2", "count: 1"))
    for model in repository.glob("*/1/model.py"):
        model.with_name("root").write_text(str(Path(__file__).parents[2]))


def _shared_host_bytes():
    """As a card's memory does, this grows with each model process."""
    return shutil.disk_usage("/dev/shm").used


EMULATED_RIG = GpuRig(
    STAND_IN, HostTorchPlan, _serve_without_a_gpu, {SYSTEM_MEMORY: in_host_memory}, _shared_host_bytes
)
