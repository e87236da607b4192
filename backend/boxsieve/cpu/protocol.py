"""What the engine's Python side and its compiled side share. Importing it does not load Numba."""

import numpy as np

SEARCH, PACK, DECODE = 1, 2, 4

# The first bytes of a workspace. Memory is handed out upwards from `top`, and freed by lowering it again.
# `clock` is the address of C's `clock_gettime`, or 0 where the call has no `deadline`.
WORKSPACE = np.dtype([(name, "i8") for name in ("top", "end", "peak", "clock", "deadline")], align=True)

# What a search leaves for each image.
FOUND = np.dtype([("survivors", "i8"), ("count", "i8"), ("candidates", "i8")], align=True)


class WorkspaceFull(Exception):
    """`peak` says how far the workspace would have had to reach."""
