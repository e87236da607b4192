"""Runs boxsieve's CUDA kernels and launch code on the CPU. It proves logic, not speed: see docs/cuda.md."""

import contextlib
import functools
from unittest import mock

import numpy as np

from boxsieve.cuda import spaces
from tests.emulator.device import EmulatedArray, EmulatedDevice, EmulatorError

__all__ = ["EmulatedArray", "EmulatorError", "device", "download", "install", "space", "upload"]


@functools.cache
def _space(device_id):
    return spaces.CudaSpace(EmulatedDevice(device_id))


def space(device_id=0):
    return _space(device_id)


def device(device_id=0):
    """Return the emulated device, for its seed and its counts."""
    return space(device_id).device


def upload(array, device_id=0):
    """Copy a NumPy array or a host torch tensor to the device. Its strides stay, and its gaps hold poison."""
    type_name = None
    if str(getattr(array, "dtype", "")) == "torch.bfloat16":
        import torch

        array, type_name = array.view(torch.int16).numpy().view(np.uint16), "bfloat16"
    array = np.asarray(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if array.size]
    before, after = -sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
    buffer = np.full(before + after + array.itemsize, 0xFF, np.uint8)
    memory = np.ndarray(array.shape, array.dtype, buffer, before, array.strides if array.size else None)
    memory[...] = array
    return EmulatedArray(memory, device_id, type_name)


def download(array):
    return array.memory.copy()


def install():
    """Make the emulated device the GPU of `device_space` and of foreign DLPack arrays.

    It stays so for the process, or until the result is closed or its `with` block ends.
    """
    installed = contextlib.ExitStack()
    installed.enter_context(mock.patch.object(spaces, "use_gpu", space))
    installed.enter_context(mock.patch.object(spaces, "dlpack_space", lambda x: space(x.__dlpack_device__()[1])))
    return installed


spaces.SPACE_FINDERS[EmulatedArray] = lambda array: space(array.device_id)
