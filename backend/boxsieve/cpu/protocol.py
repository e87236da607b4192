"""What the engine's Python side and its compiled side share. Importing it does not load Numba."""

import numpy as np

SEARCH, PACK, DECODE = 1, 2, 4

# The first bytes of a workspace. Memory is handed out upwards from `top`, and freed by lowering it again.
WORKSPACE = np.dtype([("top", "i8"), ("end", "i8"), ("peak", "i8")], align=True)

# What a search leaves for each image.
FOUND = np.dtype([("survivors", "i8"), ("count", "i8"), ("candidates", "i8")], align=True)


class WorkspaceFull(Exception):
    """`peak` says how far the workspace would have had to reach."""
