"""The GPU of one model instance: one stream, on which arrays are made, joined and brought back without waiting."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.cuda.device import ServingDevice, Strided, packed_strides
from boxsieve.cuda.schedule import gather_launches
from boxsieve.cuda.spaces import Adopted, device_space
from boxsieve.steps.model_config import ModelConfig

_GATHERED_BYTES = 2**18  # a larger array takes longer to copy twice than a transfer takes to start


class InstanceGpu:
    def __init__(self, index: int) -> None:
        self.space = device_space(index)
        self.device = cast(ServingDevice, self.space.device)
        self.device.use_own_stream()
        self.mark, self.seconds_between = self.device.mark, self.device.seconds_between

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

    def send_all(self, arrays: Sequence[np.ndarray]) -> list[Adopted]:
        """Bring host arrays to the GPU in one copy. They lie at `packed_starts`."""
        starts = packed_starts([array.nbytes for array in arrays])
        host, (owner, address) = self.device.pinned(starts[-1]), self.device.allocate(starts[-1])
        sent = []
        for array, start in zip(arrays, starts, strict=False):
            host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            strides = packed_strides(array.shape, array.itemsize)
            strided = Strided(address + start, array.shape, strides, array.dtype.name, array.itemsize, owner)
            sent.append(Adopted(strided, self.space))
        self.device.copy(address, host.ctypes.data, host.size, host)
        return sent

    def fetch_all(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Return host arrays that hold the values once the stream has been waited for. Small ones share one copy."""
        packed = list(map(self.packed, arrays))
        small = {i: x for i, x in enumerate(packed) if isinstance(x, Strided) and 0 < _size(x) <= _GATHERED_BYTES}
        gathered = dict(zip(small, self._gather(list(small.values())), strict=True)) if len(small) > 1 else {}
        fetched = []
        for index, array in enumerate(packed):
            if isinstance(array, Strided):
                data = gathered[index] if index in gathered else self.device.fetch(array.address, _size(array))
                array = data.view(array.dtype).reshape(array.shape)
            fetched.append(array)
        return fetched

    def fetch(self, array: Array) -> np.ndarray:
        return self.fetch_all([array])[0]

    def _gather(self, arrays: Sequence[Strided]) -> list[np.ndarray]:
        sizes = list(map(_size, arrays))
        starts = packed_starts(sizes)
        owner, address = self.device.allocate(starts[-1])
        pieces = [(x.address, address + start, size) for x, start, size in zip(arrays, starts, sizes, strict=False)]
        self.device.launch(gather_launches(pieces), owner)
        host = self.device.fetch(address, starts[-1])
        return [host[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def packed_starts(sizes: Sequence[int]) -> list[int]:
    """Return where each of these runs of bytes starts, aligned for any type, and then where the last ends."""
    return [0, *itertools.accumulate(-(-size // 8) * 8 for size in sizes)]


def assigned_gpu(config: ModelConfig, warn: Callable[[str], None]) -> InstanceGpu | None:
    if config.device_id is None:
        return None
    if importlib.util.find_spec("cupy") is None:
        warn(f"{config.name} runs on the CPU, not GPU {config.device_id}: add boxsieve's 'cuda12' or 'cuda13' extra")
        return None
    return InstanceGpu(config.device_id)


def _size(array: Strided | np.ndarray) -> int:
    return math.prod(array.shape) * array.item_size if isinstance(array, Strided) else array.nbytes
