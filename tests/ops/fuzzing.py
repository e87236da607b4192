"""Seeded damage to valid calls."""

import inspect

import numpy as np

import boxsieve
from tests.ops.cases import random_call

_EXTREMES = [np.nan, np.inf, -np.inf, -1, 0, 0.5, 1e-42, 3e38, -3e38, 2**31, 1e6]
_PARAMETERS = [
    *_EXTREMES,
    *(None, True, 1, 3, -(2**63), 2**63, 10**400, 1e300, 1j, "", "0.5", b"1", {}, object()),
    *([], [1], [0.5, None], [[1, 2]], [np.nan] * 2, [1e-42] * 4, np.float32(2), np.zeros((2, 2))),
]
_NOT_ARRAYS = [None, "boxes", 3, 0.5, {}, [], [[1.0, 2.0], [3.0]], [None], object()]
_HOST_ONLY_TYPES = [">f4", "U3", "O", "m8[s]"]


def _pick(rng, values):
    return values[rng.integers(len(values))]


def _with_extremes(rng, array):
    array = array.astype(np.float32) if array.dtype.kind == "f" or rng.random() < 0.5 else array.astype(np.int64)
    extremes = _EXTREMES if array.dtype.kind == "f" else [-1, 2**31, 2**63 - 1, -(2**63), 10**6]
    hit = rng.random(array.shape) < _pick(rng, [0.1, 0.5, 1])
    array[hit] = rng.choice(extremes, hit.sum())
    return array


def _damaged_array(rng, array):
    axis = rng.integers(array.ndim)
    with np.errstate(all="ignore"):
        return _pick(
            rng,
            [
                *[lambda: _with_extremes(rng, array)] * 5,
                lambda: array[None],
                lambda: array[..., None],
                lambda: array.ravel(),
                lambda: array.T,
                lambda: np.array(1, array.dtype),
                lambda: np.delete(array, slice(_pick(rng, [1, None])), axis),
                lambda: np.repeat(array, 2, axis),
                lambda: array.astype(_pick(rng, ["?", "u1", "i4", "i8", "f2", "c8"])),
                lambda: _pick(rng, _NOT_ARRAYS),
            ],
        )()


def _damaged(rng, value):
    if isinstance(value, np.ndarray):
        return _damaged_array(rng, value)
    if rng.random() < 0.25:
        return _pick(rng, [None, [], value[0], value[1:], value * 2])
    return [_damaged_array(rng, value[0]), *value[1:]]


def damaged_call(name, seed, *, host_only):
    """Return a random call's arguments, with one or two of them replaced.

    `host_only` allows element types that no GPU array has.
    """
    rng = np.random.default_rng(seed)
    call = random_call(name, seed, _pick(rng, [1, 12, 70]))
    arrays = [key for key, value in call.items() if isinstance(_first(value), np.ndarray)]
    others = [key for key in inspect.signature(getattr(boxsieve, name)).parameters if key not in arrays]
    if rng.random() < 0.6:
        key = _pick(rng, arrays)
        call[key] = _damaged(rng, call[key])
        if host_only and seed % 10 == 0 and isinstance(call[key], np.ndarray):
            call[key] = np.zeros(call[key].shape, _HOST_ONLY_TYPES[seed // 10 % 4])
        if rng.random() < 0.8:
            return call
    value = _pick(rng, _PARAMETERS)
    return call | {_pick(rng, others): value}


def _first(value):
    return value[0] if isinstance(value, list) else value
