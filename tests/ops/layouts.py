"""The same values, laid out in memory in other ways."""

import numpy as np


def _strided(array):
    """Gaps hold a score that would win, were it read."""
    view = np.full([2 * size + 1 for size in array.shape], 99, array.dtype)[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def _padded_rows(array):
    view = np.full((*array.shape[:-1], array.shape[-1] + 3), 99, array.dtype)[..., 1:-2]
    view[...] = array
    return view


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def _record_field(array):
    """Strides that are no multiple of the item size."""
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "channels_last": lambda array: np.moveaxis(np.moveaxis(array, 1 % array.ndim, -1).copy(), -1, 1 % array.ndim),
    "strided": _strided,
    "padded_rows": _padded_rows,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read_only": _read_only,
    "unaligned": _unaligned,
    "record_field": _record_field,
}
