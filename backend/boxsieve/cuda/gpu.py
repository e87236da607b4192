"""One GPU with the kernels loaded, driven through CuPy's bindings on any library's stream."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
from cupy import cuda
from cupy.cuda import driver, runtime

from boxsieve.core.errors import BadValueError
from boxsieve.cuda.compiler import cached_cubin
from boxsieve.cuda.declarations import INLINE_RECORDS
from boxsieve.cuda.device import Launch
from boxsieve.cuda.schedule import KERNEL_NAMES

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._held_by_graphs: list[object] = []
        self._module = cuda.Module()
        with cuda.Device(index) as device:
            self._module.load(cached_cubin(int(device.compute_capability)))
            self._functions = {name: self._module.get_function(name).ptr for name in KERNEL_NAMES}

    def launch(self, launches: Sequence[Launch], stream: int, needed: object) -> None:
        """Queue kernels. Nothing reports a graph's end, so what a captured launch has `needed` is never freed."""
        previous = runtime.getDevice()
        runtime.setDevice(self.index)  # even if unchanged: it gives a new thread the context that the driver needs
        try:
            for name, grid_x, grid_y, threads, argument in launches:
                pointer = ctypes.c_char_p(argument)
                parameters = ctypes.addressof(pointer)
                driver.launchKernel(self._functions[name], grid_x, grid_y, 1, threads, 1, 1, 0, stream, parameters, 0)
            if stream != 0 and runtime.streamIsCapturing(stream):
                self._held_by_graphs.append(needed)
        finally:
            if previous != self.index:
                runtime.setDevice(previous)

    def expect_no_capture(self, stream: int) -> None:
        """A captured upload would replay from a staging buffer that has since been reused."""
        if stream != 0 and runtime.streamIsCapturing(stream):
            raise BadValueError(
                None,
                "a CUDA graph cannot capture an upload: expected every array on the GPU, "
                f"at most {INLINE_RECORDS} feature levels, and the same call made once before the capture",
            )

    def store(self, data: np.ndarray, stream: int) -> tuple[object, int]:
        """Copy bytes to memory outside every pool.

        A pool would reuse them while another stream still reads, and torch.compile's graphs refuse to share theirs.
        """
        with cuda.Device(self.index):
            self.expect_no_capture(stream)
            try:
                memory = cuda.Memory(data.size)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                raise MemoryError(str(error)) from error
            if data.size:
                runtime.memcpyAsync(memory.ptr, data.ctypes.data, data.size, runtime.memcpyHostToDevice, stream)
                runtime.streamSynchronize(stream)
        return memory, memory.ptr

    def download(self, address: int, size: int, stream: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        if size:
            with cuda.Device(self.index):
                runtime.memcpyAsync(data.ctypes.data, address, size, runtime.memcpyDeviceToHost, stream)
                runtime.streamSynchronize(stream)
        return data

    def synchronize(self, stream: int) -> None:
        with cuda.Device(self.index):
            runtime.streamSynchronize(stream)


open_gpu = functools.cache(Gpu)
