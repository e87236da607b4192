"""A device whose memory is NumPy's and whose kernels run on fibres."""

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np

from boxsieve.cuda.compiler import KERNELS
from boxsieve.cuda.device import Strided
from tests.emulator.build import build

_one_kernel_at_a_time = threading.Lock()
OWN_STREAM = 0x5EED
_ALIGNMENT = 256
_LIBC = ctypes.CDLL(None)
_POISONS = (0xA5, 0xFF, 0x00, 0x7F)  # a negative number, NaN, a plausible start value, a huge number


class EmulatorError(RuntimeError):
    """A launch that a GPU would refuse, or that could hang one."""


class Launched(NamedTuple):
    kernel: str
    blocks: int
    barriers: int  # over all blocks: a measure of work that does not depend on the clock
    steps: int  # basic blocks that the busiest thread ran, if the device counts them
    pair_tests: int  # comparisons of two boxes' reaches


class EmulatedArray:
    """Device memory: NumPy cannot read it by accident. bfloat16 is stored as uint16."""

    def __init__(self, memory, device_id=0, type_name=None):
        self.memory, self.device_id = memory, device_id
        self.shape, self.ndim, self.dtype = memory.shape, memory.ndim, memory.dtype
        self.type_name = type_name or memory.dtype.name

    def __getitem__(self, index):
        return EmulatedArray(self.memory[index], self.device_id, self.type_name)

    def reshape(self, *shape):
        return EmulatedArray(self.memory.reshape(*shape), self.device_id, self.type_name)

    def __array__(self, *args, **kwargs):
        raise TypeError("an emulated array is on the device: download it")

    def __dlpack_device__(self):
        return 2, self.device_id

    def __dlpack__(self, *, stream=None):
        assert stream != 0, "DLPack forbids stream 0"
        return self.memory.__dlpack__()


def _aligned_bytes(size):
    """Aligned as CUDA's allocations are. The block has just this size, so that the sanitizer sees an overrun."""
    address = ctypes.c_void_p()
    if _LIBC.posix_memalign(ctypes.byref(address), ctypes.c_size_t(_ALIGNMENT), ctypes.c_size_t(size)):
        raise MemoryError(size)
    block = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(block, _LIBC.free, address)
    return np.frombuffer(block, np.uint8)


@functools.cache
def _library(folder, count_steps):
    sanitize = "BOXSIEVE_EMULATOR_SANITIZE" in os.environ
    library = ctypes.CDLL(str(build(folder, sanitize=sanitize, count_steps=count_steps)))
    size = ctypes.c_size_t
    library.launch.argtypes = [ctypes.c_char_p, size, size, size, ctypes.c_char_p, size, ctypes.c_uint, ctypes.c_int]
    library.launch.restype = ctypes.c_char_p
    library.barriers_passed.restype = library.most_steps.restype = library.pairs_tested.restype = ctypes.c_uint64
    return library


class EmulatedDevice:
    """`seed` sets the order of blocks, warps and lanes, and the poison in fresh memory. Seed 0 is index order.

    `launches` lists what ran, and `waits` counts host synchronisations.
    `copies` lists the bytes of each copy to the device.
    An allocation above `memory_limit` bytes fails.
    """

    def __init__(self, index=0, kernels=KERNELS, *, count_steps=False):
        self.index, self.kernels, self._count_steps = index, kernels, count_steps
        self.seed = int(os.environ.get("BOXSIEVE_EMULATOR_SEED", 1))
        self.memory_limit = 2**34
        self._stream, self._fetches = 0, []
        self.reset_counts()

    def reset_counts(self):
        self.launches, self.waits, self.uploads, self.largest_allocation = [], 0, 0, 0
        self.copies, self.fetches, self.fetched_bytes = [], 0, 0

    def owns(self, array):
        return type(array) is EmulatedArray and array.device_id == self.index

    def inspect(self, array):
        address, shape, strides, type_name, item_size, _ = self.strided(array)
        return (shape, strides, type_name, address % item_size), address

    def strided(self, array):
        memory = array.memory
        address = memory.ctypes.data if memory.size else 0  # as CuPy and torch do
        return Strided(address, memory.shape, memory.strides, array.type_name, memory.itemsize, array)

    def stream(self):
        return self._stream

    def use_own_stream(self):
        self._stream = OWN_STREAM

    def selected(self):
        return contextlib.nullcontext()

    def empty(self, shape, dtype):
        return self.new_array(shape, np.dtype(dtype.name.lower()))

    def new_array(self, shape, dtype):
        memory, address = self.allocate(int(np.prod(shape, dtype=np.int64)) * dtype.itemsize)
        return EmulatedArray(memory.view(dtype).reshape(shape), self.index), address

    def allocate(self, size):
        if size > self.memory_limit:
            raise MemoryError(f"the emulated GPU cannot allocate {size:,} bytes")
        self.largest_allocation = max(self.largest_allocation, size)
        memory = _aligned_bytes(size)
        memory[:] = self._poison()
        return memory, memory.ctypes.data if size else 0

    def upload(self, data):
        self.uploads += 1
        memory, address = self.allocate(data.size)
        memory[:] = data
        return memory, address

    def store(self, data):
        self.waits += 1
        return self.upload(data)

    def download(self, address, size):
        self.waits += 1
        return np.frombuffer(ctypes.string_at(address, size), np.uint8).copy()

    def copy(self, target, source, size, owner):
        self.copies.append(size)
        ctypes.memmove(target, source, size)

    def pinned(self, size):
        return np.full(size, self._poison(), np.uint8)

    def mark(self):
        return time.perf_counter()

    def seconds_between(self, start, end):
        return end - start

    def fetch(self, address, size):
        """The bytes are poison until the next wait."""
        self.fetches += 1
        self.fetched_bytes += size
        host = np.full(size, self._poison(), np.uint8)
        self._fetches.append((host, np.frombuffer(ctypes.string_at(address, size), np.uint8)))
        return host

    def launch(self, launches, scratch=None, constants=None):
        for name, grid_x, grid_y, threads, argument in launches:
            with _one_kernel_at_a_time:
                library = _library(self.kernels, self._count_steps)
                barriers, pairs = library.barriers_passed(), library.pairs_tested()
                sizes = grid_x, grid_y, threads
                error = library.launch(name.encode(), *sizes, argument, len(argument), self.seed, self._poison())
                barriers, pairs = library.barriers_passed() - barriers, library.pairs_tested() - pairs
                self.launches.append(Launched(name, grid_x * grid_y, barriers, library.most_steps(), pairs))
            if error:
                raise EmulatorError(f"{name}: {error.decode()}")

    def synchronize(self):
        self.waits += 1
        while self._fetches:
            np.copyto(*self._fetches.pop())

    def _poison(self):
        return _POISONS[(self.seed - 1) % len(_POISONS)]
