"""Each operator in plain NumPy, from the originals' rules. It shares no code with the package.

A reference takes the operator's arguments and returns `Expected`: the outputs of the exact and the padded form.
"""

import numpy as np

from tests.ops.reference import detections, proposals


def expect(name, arguments):
    with np.errstate(all="ignore"):
        return getattr(proposals if hasattr(proposals, name) else detections, name)(**arguments)
