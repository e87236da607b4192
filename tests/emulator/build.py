"""Compiles .cu files with the host compiler into a library that runs them on fibres."""

import hashlib
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
_WARNINGS = ["-Wall", "-Wextra", "-Wdouble-promotion", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized", "-Werror"]
_SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_SHARED = re.compile(r"__shared__ ([^;]+?) (\w+)((?:\[[^\]]+\])*);")
_PAIR_TEST = re.compile(r"DEVICE bool intersect\([^)]*\) \{")
_KERNEL = re.compile(r"__global__ void __launch_bounds__\((\w+)[^)]*\)\s+(\w+)\(")


def build(folder, *, sanitize=False, count_steps=False):
    """Return the library for the kernels in `folder`, compiling it unless the same sources were compiled before."""
    sources = {path.name: path.read_text() for path in sorted(folder.glob("*.cu*"))}
    flags = [*_FLAGS, *_WARNINGS, *(_SANITIZERS if sanitize else ["-O2"])]
    tracing = ["-fsanitize-coverage=trace-pc"] * count_steps  # for the kernels alone, not the scheduler
    own = [(HERE / name).read_text() for name in ("build.py", "cuda_on_host.h", "scheduler.cpp")]
    library = CACHE / f"{hashlib.sha256(repr((sources, flags + tracing, own)).encode()).hexdigest()[:20]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            unit, built = _write_for_host(sources, folder, Path(work)), Path(work, library.name)
            kernels = unit.with_suffix(".o")
            subprocess.run(["g++", *flags, *tracing, f"-I{HERE}", "-c", unit, "-o", kernels], check=True)
            subprocess.run(["g++", *flags, kernels, HERE / "scheduler.cpp", "-o", built], check=True)
            built.replace(library)
    return library


def sanitizer_environment(folder):
    """Build the sanitized library, and return the variables under which a Python process runs it."""
    build(folder, sanitize=True)
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    standard = subprocess.check_output(["g++", "-print-file-name=libstdc++.so"], text=True).strip()
    return {
        "LD_PRELOAD": f"{runtime} {standard}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1",
        "BOXSIEVE_EMULATOR_SANITIZE": "1",
    }


def _write_for_host(sources, folder, work):
    """Copy the sources with their shared variables redirected, and return one file that includes them all."""
    declarations = itertools.count()

    def redirect(match):
        return f"auto& {match[2]} = emulator::shared<{match[1]}{match[3]}>({next(declarations)});"

    unit = ['#include "cuda_on_host.h"']
    for name, text in sources.items():
        edited = _PAIR_TEST.sub(r"\g<0> ++emulator::pair_tests;", _SHARED.sub(redirect, text))
        (work / name).write_text(f'#line 1 "{folder / name}"\n{edited}')
        if name.endswith(".cu"):
            unit.append(f'#include "{name}"')
            for threads, kernel in _KERNEL.findall(text):
                unit.append(f'const auto {kernel}_entry = emulator::kernel<{kernel}>("{kernel}", {threads});')
    path = work / "kernels.cpp"
    path.write_text("\n".join(unit))
    return path
