"""A GPU through CuPy's arrays, memory pool and current stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import cupy
import numpy as np
from cupy import cuda
from cupy.cuda import runtime

from boxsieve.core.engine import Array, ArrayKey
from boxsieve.core.operand import DType
from boxsieve.cuda.device import Launch, Strided
from boxsieve.cuda.gpu import open_gpu

_OUTPUT_TYPES = {dtype: np.dtype(dtype.name.lower()) for dtype in (DType.FLOAT32, DType.INT32, DType.INT64)}


class CupyDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        self._gpu = open_gpu(index)
        self._in_transfer: list[object] = []

    def owns(self, array: Array) -> bool:
        return isinstance(array, cupy.ndarray) and array.data.device_id == self.index

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        address = array.data.ptr
        return (array.shape, array.strides, array.dtype, address % array.itemsize), address

    def strided(self, array: Array) -> Strided:
        return Strided(array.data.ptr, array.shape, array.strides, array.dtype.name, array.itemsize, array)

    def stream(self) -> int:
        return cuda.get_current_stream(self.index).ptr

    def selected(self) -> AbstractContextManager[object]:
        return cuda.Device(self.index)

    def use_own_stream(self) -> None:
        with cuda.Device(self.index):
            self._own_stream = cuda.Stream(non_blocking=True).use()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        return self.new_array(shape, _OUTPUT_TYPES[dtype])

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, int]:
        if runtime.getDevice() != self.index:
            with cuda.Device(self.index):
                return self.new_array(shape, dtype)
        array = cupy.ndarray(shape, dtype)
        return array, array.data.ptr

    def allocate(self, size: int) -> tuple[object, int]:
        if runtime.getDevice() != self.index:
            with cuda.Device(self.index):
                return self.allocate(size)
        memory = cuda.alloc(size)
        return memory, memory.ptr

    def upload(self, data: np.ndarray) -> tuple[object, int]:
        with cuda.Device(self.index):
            self._gpu.expect_no_capture(self.stream())
            # CuPy stages pageable memory, but reads pinned memory in place whenever the stream gets there.
            array = cupy.asarray(data.copy())
        return array, array.data.ptr

    def store(self, data: np.ndarray) -> tuple[object, int]:
        return self._gpu.store(data, self.stream())

    def download(self, address: int, size: int) -> np.ndarray:
        return self._gpu.download(address, size, self.stream())

    def copy(self, target: int, source: int, size: int, owner: object) -> None:
        if size:
            self._in_transfer.append(owner)
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.stream())

    def pinned(self, size: int) -> np.ndarray:
        return np.frombuffer(cuda.alloc_pinned_memory(size), np.uint8, size) if size else np.empty(0, np.uint8)

    def mark(self) -> cuda.Event:
        return cuda.get_current_stream(self.index).record(cuda.Event())

    def seconds_between(self, start: cuda.Event, end: cuda.Event) -> float:
        return float(cuda.get_elapsed_time(start, end)) / 1000

    def fetch(self, address: int, size: int) -> np.ndarray:
        host = self.pinned(size)
        self.copy(host.ctypes.data, address, size, host)
        return host

    def launch(self, launches: Sequence[Launch], scratch: object = None, constants: object = None) -> None:
        # CuPy's pool knows nothing of graphs, and would hand a captured call's scratch to someone else.
        self._gpu.launch(launches, self.stream(), (scratch, constants))

    def synchronize(self) -> None:
        self._gpu.synchronize(self.stream())
        self._in_transfer.clear()
