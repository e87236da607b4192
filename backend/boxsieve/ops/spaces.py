"""Choosing where a call runs, from its arrays."""

import sys
from collections.abc import Sequence

import numpy as np

from boxsieve.core.engine import Array, Space
from boxsieve.core.errors import BadTypeError, BadValueError
from boxsieve.cpu.spaces import NUMPY, torch_host_space
from boxsieve.ops.torch_tensors import NeedsDispatcher, expect_plain_memory, tensors_in

_NUMPY_ARRAY = frozenset({np.ndarray})
_DLPACK_HOST = (1, 3)  # CPU, pinned
_DLPACK_CUDA = (2, 13)  # device, managed


def space_of(array: Array) -> Space:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        expect_plain_memory(torch, array)
        if array.is_cpu:
            return torch_host_space()
        on_cuda = array.is_cuda
    elif isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        for tensor in tensors_in(torch, array) if torch is not None else ():  # NumPy would read them by address
            expect_plain_memory(torch, tensor)
        return NUMPY
    else:
        device_type = array.__dlpack_device__()[0]
        if device_type in _DLPACK_HOST:
            return NUMPY
        on_cuda = device_type in _DLPACK_CUDA
    if not on_cuda:
        raise BadTypeError(
            None, f"expected an array on the CPU or a CUDA device, got one on {getattr(array, 'device', '?')}"
        )
    from boxsieve.cuda.spaces import cuda_space_of

    return cuda_space_of(array)


def common_space(spaces: Sequence[Space]) -> Space:
    """Return the first GPU space, else the first space. Host arrays follow the others to a GPU."""
    for space in spaces:
        if not space.is_host:
            return space
    return spaces[0] if spaces else NUMPY


def gather(names: Sequence[str], given: Sequence[Array], space: Space | None) -> tuple[Space, list[Space], list[Array]]:
    """Return the call's space, where each array came from, and each as an array of that space.

    An array library's refusal is raised again under the argument's name.
    """
    if (space is None or space is NUMPY) and _NUMPY_ARRAY.issuperset(map(type, given)):
        return NUMPY, [NUMPY] * len(given), list(given)
    if space is None and (torch := sys.modules.get("torch")) is not None:
        for index, array in enumerate(given):  # the usual call on tensors, which this makes a microsecond shorter
            if type(array) is not torch.Tensor or not array.is_cpu:
                break
            expect_plain_memory(torch, array, names[index])
        else:
            space = torch_host_space()
            return space, [space] * len(given), list(given)
    homes: list[Space] = []
    arrays: list[Array] = []
    try:
        for array in given:
            homes.append(space_of(array))
        space = space or common_space(homes)
        for array in given:
            arrays.append(space.adopt(array))
    except NeedsDispatcher as error:
        raise NeedsDispatcher(names[len(homes)], error.reason) from None
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not (space and space.is_host):
            raise  # a GPU's own failure; on the host, it is how NumPy refuses a DLPack type
        name = names[len(homes) if len(homes) < len(given) else len(arrays)]
        raise (BadValueError if isinstance(error, ValueError) else BadTypeError)(name, str(error)) from error
    return space, homes, arrays
