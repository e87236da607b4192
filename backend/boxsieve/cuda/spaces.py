"""Where a call on a GPU runs: a device, and the engine that launches on it."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from boxsieve.core.engine import Array, ArrayKey, Engine
from boxsieve.core.errors import BadValueError, import_extra
from boxsieve.core.operand import NeedsCopy
from boxsieve.cuda.device import Device, Strided, packed_strides
from boxsieve.cuda.dlpack import borrow
from boxsieve.cuda.engine import CudaEngine
from boxsieve.cuda.schedule import copy_launch

_DLPACK_CUDA = (2, 13)  # device, managed


class Adopted(NamedTuple):
    """GPU memory that is not an array of the space's own library. Operators take it like one."""

    strided: Strided
    space: "CudaSpace"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA[0], self.space.device.index


class CudaSpace:
    """Arrays of the device's own library are used as they are. All others become `Adopted`."""

    is_host = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self.engine: Engine = CudaEngine(device)
        self.empty, self.synchronize = device.empty, device.synchronize

    def adopt(self, array: Array) -> Array:
        device = self.device
        if device.owns(array):
            return array
        if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
            host = np.asarray(array)
            return self._upload(host.astype(host.dtype.newbyteorder("="), copy=False), host.dtype.name)
        device_type, index = array.__dlpack_device__()
        if device_type not in _DLPACK_CUDA:
            borrowed = borrow(array, None)
            return self._upload(_host_items(borrowed), borrowed.dtype)
        if index != device.index:
            raise BadValueError(
                None, f"expected all arrays on one GPU, got some on GPU {device.index} and some on GPU {index}"
            )
        if type(array) is Adopted:
            return array
        with device.selected():  # producers order their current GPU's stream, and torch refuses to export from another
            return Adopted(borrow(array, device.stream()), self)

    def constant(self, values: np.ndarray) -> Array:
        return self._copy_with(self.device.store, values, values.dtype.name)

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        if type(array) is Adopted:
            address, shape, strides, dtype, item_size, _ = array.strided
            return (shape, strides, dtype, address % (item_size or 1)), address
        return self.device.inspect(array)

    def describe(self, array: Array) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        address, shape, byte_strides, dtype, item_size, _ = self.strided(array)
        item_size = max(item_size, 1)  # types of no size are refused by name
        # One misaligned load ends the process's CUDA context, and a client picks its shared memory's offset.
        if address % item_size or any(stride % item_size for stride in byte_strides):
            raise NeedsCopy
        return shape, tuple(stride // item_size for stride in byte_strides), dtype

    def contiguous(self, array: Array) -> Array:
        source = self.strided(array)
        strides = packed_strides(source.shape, source.item_size)
        if (source.byte_strides == strides and source.address % max(source.item_size, 1) == 0) or 0 in source.shape:
            return array
        owner, address = self.device.allocate(math.prod(source.shape) * source.item_size)
        self.device.launch((copy_launch(source, address),), owner)
        return Adopted(source._replace(address=address, byte_strides=strides, owner=owner), self)

    def to_numpy(self, array: Array) -> np.ndarray:
        packed = self.strided(self.contiguous(array))
        data = self.device.download(packed.address, math.prod(packed.shape) * packed.item_size)
        if packed.dtype == "bfloat16":
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(packed.shape)
        return data.view(packed.dtype).reshape(packed.shape)

    def strided(self, array: Array) -> Strided:
        return array.strided if type(array) is Adopted else self.device.strided(array)

    def _upload(self, host: np.ndarray, dtype: str) -> Adopted:
        if host.dtype.kind not in "fiuV":  # nothing to copy: the operator refuses the type, and names the argument
            return Adopted(Strided(0, host.shape, packed_strides(host.shape, 1), dtype, 1, None), self)
        return self._copy_with(self.device.upload, host, dtype)

    def _copy_with(self, copy: Callable[[np.ndarray], tuple[object, int]], host: np.ndarray, dtype: str) -> Adopted:
        owner, address = copy(np.ascontiguousarray(host).reshape(-1).view(np.uint8))
        strides = packed_strides(host.shape, host.itemsize)
        return Adopted(Strided(address, host.shape, strides, dtype, host.itemsize, owner), self)


def _host_items(array: Strided) -> np.ndarray:
    """View host memory as opaque items, since NumPy lacks some types."""
    dtype = np.dtype((np.void, array.item_size))
    if 0 in array.shape:
        return np.empty(array.shape, dtype)
    first = np.frombuffer(memoryview((ctypes.c_char * array.item_size).from_address(array.address)), dtype)
    return np.lib.stride_tricks.as_strided(first, array.shape, array.byte_strides)


@functools.cache
def cupy_space(index: int) -> CudaSpace:
    import_extra("cupy", "cuda13")
    from boxsieve.cuda.cupy_device import CupyDevice

    return CudaSpace(CupyDevice(index))


@functools.cache
def torch_space(index: int) -> CudaSpace:
    import_extra("cupy", "cuda13")
    from boxsieve.cuda.torch_device import TorchDevice

    return CudaSpace(TorchDevice(index))


def use_gpu(index: int) -> CudaSpace:
    import_extra("cupy", "cuda13").cuda.Device(index).use()  # first: loading the kernels returns to the current GPU
    return cupy_space(index)


def device_space(device_id: int) -> CudaSpace:
    """Return a GPU's CuPy space, with its kernels loaded.

    The GPU becomes the thread's current one, so that a server's instance never opens a context on another.
    """
    return use_gpu(device_id)


# The space of an array, by its type. Devices other than CuPy's and torch's add their own.
SPACE_FINDERS: dict[type, Callable[[Array], CudaSpace]] = {Adopted: lambda array: array.space}


def cuda_space_of(array: Array) -> CudaSpace:
    finder = SPACE_FINDERS.get(type(array))
    if finder is None:
        finder = SPACE_FINDERS[type(array)] = _finder_for(array)
    return finder(array)


def dlpack_space(array: Array) -> CudaSpace:
    return cupy_space(int(array.__dlpack_device__()[1]))


def _finder_for(array: Array) -> Callable[[Array], CudaSpace]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(array, torch.Tensor):
        return lambda tensor: torch_space(tensor.get_device())
    if cupy is not None and isinstance(array, cupy.ndarray):
        return lambda array: cupy_space(array.data.device_id)
    return lambda array: dlpack_space(array)  # looked up on each call, so that an emulator can stand in
