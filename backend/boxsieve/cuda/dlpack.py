"""Reading any library's array through DLPack. The kernels need only an address and strides, so every type works."""

import ctypes

from boxsieve.core.engine import Array
from boxsieve.cuda.device import Strided, packed_strides

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def borrow(array: Array, stream: int | None) -> Strided:
    """Describe an array that is safe to read on `stream`, which is None for host memory."""
    if getattr(array, "requires_grad", False):
        array = array.detach()
    # DLPack calls the default stream 1. The capsule is never marked as used, so dropping it releases the array.
    capsule = array.__dlpack__(stream=1 if stream == 0 else stream)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    item_size = tensor.bits * tensor.lanes // 8
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple([stride * item_size for stride in tensor.strides[: tensor.ndim]])
    else:
        strides = packed_strides(shape, item_size)
    dtype = f"{_KINDS.get(tensor.kind, 'type')}{tensor.bits}" + ("" if tensor.lanes == 1 else f"x{tensor.lanes}")
    return Strided(tensor.data + tensor.byte_offset, shape, strides, dtype, item_size, (capsule, array))
