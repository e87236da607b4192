"""Where a test's arrays go."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest


@dataclass(frozen=True)
class Device:
    name: str
    upload: Callable
    download: Callable

    def run(self, function, *args, **kwargs):
        """Call an operator with its NumPy arguments on this device, and return its results as NumPy arrays."""
        result = function(*map(self._place, args), **{name: self._place(value) for name, value in kwargs.items()})
        return type(result)(*map(self.download, result)) if isinstance(result, tuple) else self.download(result)

    def _place(self, value):
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return [self.upload(array) for array in value]
        return self.upload(value) if isinstance(value, np.ndarray) else value


def cpu_device():
    return Device("cpu", np.asarray, np.asarray)


def emulated_device():
    from tests import emulator

    return Device("emulated", emulator.upload, emulator.download)


@functools.cache
def _gpu_problem():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"no GPU: {error}"
    return None


def gpu_device():
    if problem := _gpu_problem():
        pytest.skip(problem)
    import cupy

    return Device("gpu", cupy.asarray, cupy.asnumpy)
