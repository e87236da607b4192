"""Host arrays: NumPy, torch, and through DLPack anything else."""

import functools
from ctypes import addressof

import numpy as np

from boxsieve.core.engine import Array, ArrayKey, Engine
from boxsieve.core.operand import DType, NeedsCopy
from boxsieve.cpu.engine import CPU_ENGINE, first_byte

_OUTPUT_DTYPES = {dtype: np.dtype(dtype.name.lower()) for dtype in (DType.FLOAT32, DType.INT32, DType.INT64)}


class NumpySpace:
    engine: Engine = CPU_ENGINE
    is_host = True

    def adopt(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        if hasattr(array, "detach"):  # torch exports nothing that requires a gradient
            array = array.detach()
        return np.from_dlpack(array) if hasattr(array, "__dlpack__") else np.asarray(array)

    def constant(self, values: np.ndarray) -> Array:
        return self.adopt(values)

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        try:
            address = addressof(first_byte(array))
        except (TypeError, ValueError):  # read-only, strided or empty: the general way is three times slower
            address = array.ctypes.data
        return (array.shape, array.strides, array.dtype), address

    def describe(self, array: Array) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        dtype, size = array.dtype, array.itemsize or 1
        if any(stride % size for stride in array.strides):
            raise NeedsCopy
        return array.shape, tuple(stride // size for stride in array.strides), _type_name(dtype)

    def contiguous(self, array: Array) -> Array:
        return np.array(array, order="C")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        array = np.empty(shape, _OUTPUT_DTYPES[dtype])
        return array, addressof(first_byte(array)) if array.size else 0

    def to_numpy(self, array: Array) -> np.ndarray:
        return array


@functools.cache
def _type_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


class TorchHostSpace:
    engine: Engine = CPU_ENGINE
    is_host = True

    def __init__(self) -> None:
        import torch

        self._torch, self._device = torch, torch.device("cpu")
        self._dtypes = {dtype: getattr(torch, dtype.name.lower()) for dtype in _OUTPUT_DTYPES}

    def adopt(self, array: Array) -> Array:
        if isinstance(array, self._torch.Tensor):
            return array
        return self._torch.from_numpy(np.array(NUMPY.adopt(array)))  # a copy: torch takes no read-only array

    def constant(self, values: np.ndarray) -> Array:
        return self.adopt(values)

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        return (array.shape, array.stride(), array.dtype), array.data_ptr()

    def describe(self, array: Array) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        return tuple(array.shape), array.stride(), str(array.dtype).removeprefix("torch.")

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        # torch takes twice as long to read a positional shape and a device's name.
        array = self._torch.empty(size=shape, dtype=self._dtypes[dtype], device=self._device)
        return array, array.data_ptr()

    def to_numpy(self, array: Array) -> np.ndarray:
        return (array.float() if array.dtype is self._torch.bfloat16 else array).numpy(force=True)


NUMPY = NumpySpace()
torch_host_space = functools.cache(TorchHostSpace)
