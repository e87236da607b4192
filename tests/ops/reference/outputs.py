"""The form of a reference's answer, and the comparison with it."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    """Output arrays in order. float64 marks float32 values that depend on how `exp`, `sin` or `cos` round."""

    exact: tuple
    padded: tuple


class Found(NamedTuple):
    """One image's detections."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    rows: np.ndarray

    def take(self, indices):
        return Found(*(column[indices] for column in self))

    def by_score(self):
        return self.take(np.argsort(-self.scores, kind="stable"))


def pad(images, capacity, fill=0, dtype=None):
    result = np.full((len(images), capacity, *images[0].shape[1:]), fill, dtype or images[0].dtype)
    for target, values in zip(result, images, strict=True):
        target[: len(values)] = values
    return result


def counts(images, dtype=np.int32):
    return np.array([len(values) for values in images], dtype)


def as_detections(images, capacity):
    boxes, scores, classes, rows = zip(*images, strict=True)
    integers = pad(classes, capacity, 0, np.int32), pad(rows, capacity, -1, np.int32)
    return counts(rows)[:, None], pad(boxes, capacity), pad(scores, capacity), *integers


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def assert_matches(result, expected):
    """Shapes, types and values are equal, apart from rounding where `expected` is float64."""
    names = getattr(result, "_fields", ("result",))
    for name, actual, wanted in zip(names, as_tuple(result), as_tuple(expected), strict=True):
        if wanted.dtype == np.float64:
            assert (actual.shape, actual.dtype) == (wanted.shape, np.float32), name
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=4e-6 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=name, strict=True)
