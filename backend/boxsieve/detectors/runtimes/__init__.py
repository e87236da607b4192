"""What runs a detector's networks. A runtime is a module with a `RUNTIME`, and a line here."""

from typing import TYPE_CHECKING

from boxsieve.core.errors import BoxsieveError, import_extra

if TYPE_CHECKING:
    from boxsieve.detectors.runtimes.base import Runtime

TARGETS = {"cpu": "onnx_runtime", "tensorrt": "tensorrt"}  # the first is the default
DEFAULT_TARGET = next(iter(TARGETS))


def runtime_for(target: str) -> "Runtime":
    """It is imported on demand, so that `--help` needs no ONNX."""
    if target not in TARGETS:
        raise BoxsieveError(f"--target: expected {' or '.join(TARGETS)}, got {target!r}")
    runtime: Runtime = import_extra(f"{__name__}.{TARGETS[target]}", "onnx").RUNTIME
    return runtime
