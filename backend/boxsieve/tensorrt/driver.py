"""NVIDIA's driver, asked directly: a build needs no CuPy, and CuPy gives one error for no driver and an old one."""

import ctypes

from boxsieve.core.errors import BoxsieveError

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_OLDEST_CUDA = 12


def driver_cuda_version() -> tuple[int, int]:
    """Return the latest CUDA that the driver runs, or say why there is no GPU to use."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise BoxsieveError("no NVIDIA driver is installed") from error
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        raise BoxsieveError("the NVIDIA driver sees no GPU")
    if status:
        raise BoxsieveError(f"the NVIDIA driver does not start (CUDA error {status}): see nvidia-smi")
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major < _OLDEST_CUDA:
        raise BoxsieveError(f"the NVIDIA driver is too old: it runs CUDA {major}.{minor}, not {_OLDEST_CUDA}")
    return major, minor


def has_gpu() -> bool:
    try:
        driver_cuda_version()
    except BoxsieveError:
        return False
    return True
