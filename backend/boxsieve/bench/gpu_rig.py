"""What the GPU's serving benchmark needs of the machine: a runtime for the network, and the card's memory."""

import functools
import importlib.util
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from boxsieve.bench.photo_models import OPTIONS
from boxsieve.bench.shared_memory import Place, in_gpu_memory, in_host_memory
from boxsieve.bench.torch_network import TorchPlan
from boxsieve.core.errors import import_extra
from boxsieve.detectors.export import export
from boxsieve.launcher.repositories import CONFIG_FILE, read_config
from boxsieve.tensorrt import runtime
from boxsieve.tensorrt.driver import driver_cuda_version
from boxsieve.tensorrt.library import import_tensorrt, name_and_version
from boxsieve.tensorrt.loaded_plan import LoadedPlan

SYSTEM_MEMORY, CUDA_MEMORY = "system shared memory", "CUDA shared memory"
STAND_IN = "torch, in TensorRT's place"


class GpuRig(NamedTuple):
    runtime: str
    load_plan: Callable[[Path], LoadedPlan]
    stand_in: Callable[[Path], None] | None  # edits an export that has no plans, so that it serves
    transports: Mapping[str, Place]
    used_bytes: Callable[[], int]  # of the card, by all processes

    def export(self, network: Path, out: Path, name: str, *, fuse: bool) -> Path:
        export(str(network), out, OPTIONS, name=name, target="tensorrt", build=self.stand_in is None, fuse=fuse)
        if self.stand_in is not None:
            self.stand_in(out)
        return out


def this_machine() -> GpuRig:
    """Take TensorRT if it is installed."""
    import_extra("cupy", f"cuda{min(driver_cuda_version()[0], 13)}")
    transports: dict[str, Place] = {SYSTEM_MEMORY: in_host_memory, CUDA_MEMORY: in_gpu_memory}
    if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        return GpuRig(name_and_version(import_tensorrt()), runtime.load_plan, None, transports, _used_bytes)
    stand_in = functools.partial(serve_plans_with, Path(__file__).with_name("torch_plan_model.py"))
    return GpuRig(STAND_IN, TorchPlan, stand_in, transports, _used_bytes)


def serve_plans_with(model_file: Path, repository: Path) -> None:
    """Make each model that runs a plan a Python model, with this file as its code."""
    for path in repository.glob(f"*/{CONFIG_FILE}"):
        config = read_config(path.parent)
        if config.backend == "tensorrt":
            config.parameters["operator"].string_value = "tensorrt"
        if any(key.endswith("operator") and x.string_value == "tensorrt" for key, x in config.parameters.items()):
            config.backend = "python"
            path.write_text(str(config), encoding="utf-8")
            shutil.copy(model_file, path.parent / "1" / "model.py")


def _used_bytes() -> int:
    free, total = import_extra("cupy", "cuda13").cuda.runtime.memGetInfo()
    return int(total - free)
