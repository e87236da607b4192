"""Which TensorRT builds and loads plans. The two libraries have one interface, but cannot read each other's plans."""

import functools
import importlib
from types import ModuleType
from typing import Any

from boxsieve.core.errors import BoxsieveError


def import_tensorrt() -> ModuleType:
    """Return TensorRT if it is installed, else TensorRT-RTX."""
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            tensorrt = importlib.import_module(name)
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise BoxsieveError(f"{name} is installed, but cannot be imported: {error}") from error
        if not is_rtx(tensorrt) and int(tensorrt.__version__.split(".")[0]) < 10:
            raise BoxsieveError(f"expected TensorRT 10 or later, found {tensorrt.__version__}")
        return tensorrt
    raise BoxsieveError(
        "TensorRT is not installed: add boxsieve's 'tensorrt' extra, e.g. pip install '.[tensorrt]' in a clone, "
        "or in NVIDIA's image pip install tensorrt in that Triton's version; "
        "export needs none with --no-build or --target cpu"
    )


def is_rtx(tensorrt: ModuleType) -> bool:
    return tensorrt.__name__ == "tensorrt_rtx"


def name_and_version(tensorrt: ModuleType) -> str:
    return f"{'TensorRT-RTX' if is_rtx(tensorrt) else 'TensorRT'} {tensorrt.__version__}"


@functools.cache
def started_logger(tensorrt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process, so there is one, which is never freed."""
    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    tensorrt.init_libnvinfer_plugins(logger, "")  # RoiAlign is a plugin, both to parse and to load
    return logger
