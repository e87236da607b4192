"""A padded call cannot check values that lie on the device, so the kernels must survive any.

`test_random_jobs.py` runs this file under the sanitizers too.
"""

import numpy as np
import pytest

from boxsieve import padded
from tests.cuda.workload_calls import crowd
from tests.ops.cases import OPERATOR_NAMES, map_arrays, random_call

_WILD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-44, 0.0, -1.0, 2.0**31, 1e19]
_WILD_INTEGERS = [-(2**31), 2**31 - 1, -1, 0, 10**6]


@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_any_values_give_the_same_result_in_any_order(cuda, emulated, name, share):
    rng = np.random.default_rng(0)

    def spoil(array):
        wild = rng.choice(_WILD_FLOATS if array.dtype.kind == "f" else _WILD_INTEGERS, array.shape)
        with np.errstate(over="ignore"):
            return np.where(rng.random(array.shape) < share, wild, array).astype(array.dtype)

    for seed, rows in enumerate([None, None, None, 600]):
        arguments, results = map_arrays(spoil, random_call(name, seed, rows)), []
        for emulated.seed in (1, 2):  # with different poison, so that a read of unwritten memory shows
            results.append(cuda.run(getattr(padded, name), **arguments))
        np.testing.assert_equal(tuple(results[0]), tuple(results[1]))


@pytest.mark.parametrize(
    ("splits", "used"),
    [([-5, 40, 60], [0, 40, 60]), ([70, 2**40, 9], [70, 30, 0]), ([2**62, 2**62, 2**62], [100, 0, 0])],
)
def test_row_counts_are_held_within_the_rows(cuda, splits, used):
    boxes, scores = crowd(100)
    arrays = np.c_[scores, scores], np.c_[boxes, boxes]
    result = cuda.run(padded.box_with_nms_limit, *arrays, np.int64(splits))
    np.testing.assert_equal(tuple(result), tuple(padded.box_with_nms_limit(*arrays, np.int64(used))))
