"""Whether /dev/shm has room for the tensors that Triton hands to its Python models."""

import shutil
from pathlib import Path

FOLDER = Path("/dev/shm")
# An instance's region grows to twice its largest batch, and the limits admit 256 MiB for one image.
_ENOUGH_MIB = 512


def shortage() -> str | None:
    """Return a warning if there is too little. Small requests still work then, so it is no reason to stop."""
    usage = shutil.disk_usage(FOLDER) if FOLDER.is_dir() else None
    free_mib = usage.free >> 20 if usage else 0
    if free_mib >= _ENOUGH_MIB or (usage and usage.total == 0):  # a tmpfs without a limit states a size of 0
        return None
    return (
        f"{FOLDER} has only {free_mib} MiB free, and requests that do not fit there will fail. Give it 2 GiB: "
        f"--shm-size=2g with docker run, shm_size in Compose, or an emptyDir with medium: Memory in Kubernetes"
    )
