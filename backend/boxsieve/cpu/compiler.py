"""How the engine is compiled. It uses no fast-math, so the order of float operations is the source's."""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from boxsieve.core.child_process import run_in_child
from boxsieve.core.compile_cache import cached
from boxsieve.core.undisturbed import undisturbed
from boxsieve.cpu.intrinsics import INNER_OPTIONS, OPTIONS, code_generator, load_code, machine_code, pickle_with_code

# Numba passes `forceinline` on to callees that do not set it.
compiled = numba.njit(forceinline=False, **INNER_OPTIONS)
inlined = numba.njit(forceinline=True, **INNER_OPTIONS)
# For the outermost functions: each that Numba compiles by itself has everything below it optimised again.
pasted = numba.njit(inline="always", **OPTIONS)

_loaded: dict[str, Callable[..., Any]] = {}


def cached_on_disk(function: Any, signature: Any, *, notice: str | None = None, **options: Any) -> Callable[..., Any]:
    """Compile a function that Python calls, or load it. It runs without the GIL. `notice` explains a long wait."""
    options = {"nogil": True, **options}
    with undisturbed():
        key = _key(function, signature, options)

    def build() -> bytes:
        if notice:
            logging.getLogger("boxsieve").warning(notice)
        compile_it = functools.partial(_compile, function, signature, options, key)
        if code := run_in_child(pickle_with_code(compile_it)):
            return code
        with undisturbed():  # this also raises any error that the child met
            return compile_it()

    if key not in _loaded:
        code = cached(function.__name__, key, build)
        with undisturbed():
            if key not in _loaded:
                _loaded[key] = load_code(numba.njit(**options)(function), code)
    return _loaded[key]


def _compile(function: Any, signature: Any, options: dict[str, Any], key: str) -> bytes:
    if _key(function, signature, options) != key:  # a child that runs another Python, or sees another Numba
        raise RuntimeError(f"the sources of {function.__name__} or its compiler have changed meanwhile")
    function.__qualname__ = f"{function.__name__}_{key[:16]}"  # names its symbol, which must differ between variants
    return machine_code(numba.njit(signature, **options)(function))


def _key(function: Any, signature: Any, options: dict[str, Any]) -> str:
    """Covers all that the machine code depends on."""
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    compilers = sys.implementation.cache_tag, np.__version__, code_generator()
    facts = ascii((function.__name__, closure, signature, options, compilers, _ENGINE_DIGEST))
    return hashlib.sha256(facts.encode() + Path(inspect.getfile(function)).read_bytes()).hexdigest()


def engine_sources() -> list[Path]:
    package = Path(__file__).parents[1]
    constants = ("job.py", "metric.py", "operand.py", "records.py", "table.py")
    return [*sorted(package.glob("cpu/*.py")), *(package / "core" / name for name in constants)]


# Read on import: after an upgrade, a running program would save its old code under the key of the new files.
_ENGINE_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in engine_sources())).hexdigest()
