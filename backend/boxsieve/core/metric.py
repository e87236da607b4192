"""How the overlap of two boxes is measured, and how close they must be for it to exceed a bound.

Each engine has the formulas, and its way of skipping pairs, in one file: `cpu/metric.py`, `cuda/kernels/metric.cuh`.
"""

from enum import IntEnum


class Metric(IntEnum):
    IOU = 0  # of upright boxes
    ROTATED_IOU = 1
    IOS = 2  # intersection over the smaller area, of upright boxes

    def skip_bound(self, lowest: float) -> float:
        """Return what two boxes need for an overlap above `lowest`. An engine may skip the pairs that lack it.

        On each axis, their extents have more than this share of the longer one in common. At 0 they need only
        meet: for IOS, the smaller box may be of any size. If `lowest` is below 0, engines skip nothing.
        """
        return min(max(lowest, 0.0), 1.0) if self is Metric.IOU else 0.0
