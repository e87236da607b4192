"""How the engine is compiled. It uses no fast-math, so the order of float operations is the source's."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from boxsieve.cpu.intrinsics import INNER_OPTIONS, OPTIONS

# Numba passes `forceinline` on to callees that do not set it.
compiled = numba.njit(forceinline=False, **INNER_OPTIONS)
inlined = numba.njit(forceinline=True, **INNER_OPTIONS)
# For the outermost functions: each that Numba compiles by itself has everything below it optimised again.
pasted = numba.njit(inline="always", **OPTIONS)


def cached_on_disk(function: Callable[..., Any], signature: Any, **options: Any) -> Callable[..., Any]:
    """Compile a function that Python calls, or load it. It runs without the GIL."""
    try:
        return numba.njit(signature, cache=True, nogil=True, **options)(function)
    except (RuntimeError, OSError):  # no folder that Numba would cache in can be written
        return numba.njit(signature, nogil=True, **options)(function)


def source_digest() -> str:
    """Numba's cache watches one file. This covers all that the machine code depends on."""
    package = Path(__file__).parents[1]
    files = [
        *sorted(package.glob("cpu/*.py")),
        *(package / "core" / name for name in ("job.py", "metric.py", "operand.py", "records.py", "table.py")),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
