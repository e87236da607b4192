"""Compiling the kernels with NVRTC.

CuPy's own compile path flushes denormals to zero, which would set the GPU's results apart from the CPU's.
"""

import ctypes
import functools
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from boxsieve.core.child_process import run_in_child
from boxsieve.core.compile_cache import cached
from boxsieve.core.errors import BoxsieveError, import_extra

KERNELS = Path(__file__).with_name("kernels")
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
OLDEST_NVRTC = (12, 1)  # the first to allow more than 4 KB of kernel parameters


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: str  # holds each kernel's registers, spills and shared memory


def load_nvrtc() -> ModuleType:
    """Return CuPy's binding. CuPy 13 cannot find the library of a pip install by itself."""
    cuda = import_extra("cupy.cuda", "cuda13")
    import_extra("cuda.pathfinder", "cuda13").load_nvidia_dynamic_lib("nvrtc")
    # That finds one library, and torch may have brought one for another CUDA than CuPy's.
    wanted = f"nvidia/*/lib/libnvrtc.so.{cuda.driver.get_build_version() // 1000}"
    if library := next((path for folder in sys.path for path in Path(folder).glob(wanted)), None):
        ctypes.CDLL(str(library))
    return cuda.nvrtc


def compile_kernels(architecture: int) -> Compiled:
    """Compile every kernel into one module, for an architecture such as 90."""
    nvrtc = load_nvrtc()
    version = ".".join(map(str, nvrtc.getVersion()))
    if nvrtc.getVersion() < OLDEST_NVRTC:
        raise BoxsieveError(f"the CUDA engine needs NVRTC 12.1 or newer, found {version}")
    if architecture not in nvrtc.getSupportedArchs():
        raise BoxsieveError(f"NVRTC {version} cannot compile for this GPU (sm_{architecture})")
    source = "".join(f'#include "{path.name}"\n' for path in sorted(KERNELS.glob("*.cu")))
    program = nvrtc.createProgram(source, "boxsieve.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"-arch=sm_{architecture}", f"-I{KERNELS}", "--ptxas-options=-v"))
        # CuPy drops the last byte, taking it for a string's terminator. It belongs to the ELF file.
        return Compiled(nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise BoxsieveError(f"NVRTC {version} failed on the kernels: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(architecture: int) -> bytes:
    key = _key()
    compile_it = functools.partial(_cubin, architecture, key)
    # If the child fails, compiling here raises its error.
    return cached(f"sm_{architecture}", key, lambda: run_in_child(pickle.dumps(compile_it)) or compile_it())


def _cubin(architecture: int, key: object) -> bytes:
    if _key() != key:  # a child may find another NVRTC than the one that torch brought to its parent
        raise BoxsieveError("the CUDA kernels or NVRTC changed while they were compiled")
    return compile_kernels(architecture).cubin


def _key() -> object:
    return [path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))], OPTIONS, load_nvrtc().getVersion()
