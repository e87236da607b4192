"""The GPU of one model instance: one stream, on which arrays are made, joined and brought back without waiting."""

import importlib.util
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.cuda.device import ServingDevice, Strided
from boxsieve.cuda.spaces import device_space
from boxsieve.steps.model_config import ModelConfig


class InstanceGpu:
    def __init__(self, index: int) -> None:
        self.space = device_space(index)
        self.device = cast(ServingDevice, self.space.device)
        self.device.use_own_stream()

    def local(self, array: Array) -> Array:
        """In an ensemble, Triton leaves a tensor on the GPU of whichever instance made it."""
        if isinstance(array, np.ndarray) or array.__dlpack_device__()[1] == self.device.index:
            return array
        import cupy

        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            source = cupy.from_dlpack(array)
        return source.copy()  # CuPy copies to the current GPU, which `device_space` made the instance's own

    def packed(self, array: Array) -> Strided | np.ndarray:
        """Return an array in C order, on this GPU or still on the host."""
        if isinstance(array, np.ndarray):
            return np.ascontiguousarray(array)
        return self.space.strided(self.space.contiguous(self.space.adopt(self.local(array))))

    def join(self, parts: Sequence[Strided | np.ndarray], alignment: int = 1) -> tuple[object, int]:
        """Return an owner and the address of packed arrays, end to end. Those that already lie so are not copied."""
        starts = [0, *itertools.accumulate(map(_size, parts))]
        if isinstance(first := parts[0], Strided) and first.address % alignment == 0:
            addresses = [part.address if isinstance(part, Strided) else None for part in parts]
            if addresses == [first.address + start for start in starts[:-1]]:
                return parts, first.address
        owner, address = self.device.allocate(starts[-1])
        for part, start in zip(parts, starts, strict=False):
            source = part.address if isinstance(part, Strided) else part.ctypes.data
            self.device.copy(address + start, source, _size(part), part)
        return owner, address

    def fetch(self, array: Array) -> np.ndarray:
        """Return a host array that holds the values once the stream has been waited for."""
        packed = self.packed(array)
        if isinstance(packed, np.ndarray):
            return packed
        return self.device.fetch(packed.address, _size(packed)).view(packed.dtype).reshape(packed.shape)

    def fetch_all(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        return [self.fetch(array) for array in arrays]

    def mark(self) -> object:
        """Return this moment. It is on the host's clock, so the time that the GPU lags behind is not in it."""
        return time.perf_counter()

    def seconds_between(self, start: object, end: object) -> float:
        """Call this after a wait."""
        return cast(float, end) - cast(float, start)


def assigned_gpu(config: ModelConfig, warn: Callable[[str], None]) -> InstanceGpu | None:
    if config.device_id is None:
        return None
    if importlib.util.find_spec("cupy") is None:
        warn(f"{config.name} runs on the CPU, not GPU {config.device_id}: add boxsieve's 'cuda12' or 'cuda13' extra")
        return None
    return InstanceGpu(config.device_id)


def _size(array: Strided | np.ndarray) -> int:
    return math.prod(array.shape) * array.item_size if isinstance(array, Strided) else array.nbytes
