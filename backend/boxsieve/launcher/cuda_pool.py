"""How large Triton's pool on each GPU should be. It holds the tensors between an ensemble's steps."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.repositories import CONFIG_FILE, mentions, read_config
from boxsieve.steps.model_config import CUDA_POOL_PARAMETER

# Triton's own 64 MB cannot hold one image's finest FPN level, and what does not fit goes through host memory.
DEFAULT_CUDA_POOL_MB = 1024
_LARGEST_SHARE = 1 / 3  # of a card. Triton takes the pool at once, and the networks must still fit


def cuda_pool_mb_for(models: Sequence[Path]) -> int:
    """Return what these models say that they can hold, and at least the default, since not every model says it."""
    needed = sum(map(_declared_mb, models))
    if needed <= DEFAULT_CUDA_POOL_MB:
        return DEFAULT_CUDA_POOL_MB
    allowed = min((max(int(size * _LARGEST_SHARE), DEFAULT_CUDA_POOL_MB) for size in gpu_sizes_mb()), default=needed)
    if allowed < needed:
        logging.getLogger(__name__).warning(
            "Full queues would hold %d MB of GPU memory, and the CUDA pool gets %d MB: under load the rest goes "
            "through the host. Export with --fp16, --fuse or a lower --max-batch-size, or raise --cuda-pool-mb.",
            needed,
            allowed,
        )
    return min(needed, allowed)


def gpu_sizes_mb() -> list[int]:
    """Ask the driver itself, which needs neither CuPy nor a context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, size, sizes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):  # 0 is success
        return []
    for index in range(count.value):
        if not (
            driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        ):
            sizes.append(size.value >> 20)
    return sizes


def _declared_mb(model: Path) -> int:
    if not mentions(model, CUDA_POOL_PARAMETER):
        return 0
    parameters = read_config(model).parameters
    text = parameters[CUDA_POOL_PARAMETER].string_value if CUDA_POOL_PARAMETER in parameters else "0"
    if not text.isdecimal():
        raise BoxsieveError(
            f"{model / CONFIG_FILE}: parameter '{CUDA_POOL_PARAMETER}': expected a whole number, got {text!r}"
        )
    return int(text)
