"""How the overlap of two boxes is measured, and how close they must be for it to exceed a bound.

Each engine has the formulas, and its way of skipping pairs, in one file: `cpu/metric.py`, `cuda/kernels/metric.cuh`.
"""

import math
from enum import IntEnum


class Metric(IntEnum):
    IOU = 0  # of upright boxes
    ROTATED_IOU = 1
    IOS = 2  # intersection over the smaller area, of upright boxes
    PROB_IOU = 3  # of rotated boxes: 1 minus the Hellinger distance of Gaussians with their variances

    def skip_bound(self, lowest: float) -> float:
        """Return what two boxes need for an overlap above `lowest`. An engine may skip the pairs that lack it.

        On each axis, their extents have more than this share of the longer one in common. At 0 they need only
        touch: for IOS, the smaller box may be of any size. Gaussians have no edge, so for PROB_IOU it is how many
        standard deviations about their centres must touch. If `lowest` is below 0, engines skip nothing.
        """
        t = min(max(lowest, 0.0), 1.0)
        if self is not Metric.PROB_IOU:
            return t if self is Metric.IOU else 0.0
        # Their Bhattacharyya coefficient must exceed 1 - (1 - t)^2, and is at most exp(-dx^2 / (4 (s1 + s2)^2)) for
        # deviations s1 and s2 along x. Below 1e-8 it is lost in float32. The other constants cover rounding.
        distance = -math.log(max(1 - (1 - t) ** 2 - 1e-6, 1e-8))
        return 2 * math.sqrt((distance + 0.01) * 1.05)
