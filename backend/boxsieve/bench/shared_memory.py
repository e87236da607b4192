"""Request tensors in shared memory. Each function registers a region with a Triton on this machine, for one block."""

import base64
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

Place = Callable[[Any, str, np.ndarray], contextlib.AbstractContextManager[Any]]  # client, input name, values
_RELEASE_SECONDS, _POLL_SECONDS = 5, 0.01


@contextlib.contextmanager
def in_host_memory(client: Any, name: str, array: np.ndarray) -> Iterator[Any]:
    key = f"boxsieve-{os.getpid()}-{name}"
    with contextlib.ExitStack() as cleanup:
        region = cleanup.enter_context(contextlib.closing(SharedMemory(key, create=True, size=array.nbytes)))
        cleanup.callback(region.unlink)
        np.ndarray(array.shape, array.dtype, region.buf)[...] = array
        client.register_system_shared_memory(key, f"/{key}", array.nbytes)
        cleanup.callback(_unregister, client.unregister_system_shared_memory, key)
        yield _input(name, array, key)


@contextlib.contextmanager
def in_gpu_memory(client: Any, name: str, array: np.ndarray) -> Iterator[Any]:
    from cupy import cuda

    key, values = f"boxsieve-{os.getpid()}-cuda-{name}", np.ascontiguousarray(array)
    region = cuda.Memory(array.nbytes)  # outside the pool, since a handle stands for a whole allocation
    cuda.runtime.memcpy(region.ptr, values.ctypes.data, array.nbytes, cuda.runtime.memcpyHostToDevice)
    cuda.runtime.deviceSynchronize()  # that copy may return before it has arrived
    handle = base64.b64encode(cuda.runtime.ipcGetMemHandle(region.ptr))
    client.register_cuda_shared_memory(key, handle, region.device_id, array.nbytes)
    try:
        yield _input(name, array, key)
    finally:
        _unregister(client.unregister_cuda_shared_memory, key)


def _unregister(unregister: Callable[[str], None], region: str) -> None:
    """Triton answers a request before it lets go of the request's regions."""
    ends = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return unregister(region)
        except grpc.InferenceServerException as error:
            if "in use" not in str(error) or time.monotonic() > ends:
                raise
        time.sleep(_POLL_SECONDS)


def _input(name: str, array: np.ndarray, region: str) -> Any:
    return grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_shared_memory(region, array.nbytes)
