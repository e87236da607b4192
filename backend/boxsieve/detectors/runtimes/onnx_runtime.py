"""ONNX Runtime on the CPU, which loads a graph as it is."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import GraphStep
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.tensorrt.recipes import PlanRecipe


class OnnxRuntime(Runtime):
    target, operator, on_gpu = "cpu", "onnx", False
    network_fields: Mapping[str, Any] = {"backend": "boxsieve", "parameters": {"operator": operator}}
    timeout_seconds = 600  # a photo can take a CPU seconds

    def check(self, options: Options, fp16: bool, build: bool) -> None:
        for flag, is_given in (("--fp16", fp16), ("--no-build", not build), ("--size-range", options.size_range)):
            if is_given:
                raise BoxsieveError(f"{flag} needs --target tensorrt")

    def recipes(self, step: GraphStep, folders: Sequence[str], max_batch_size: int) -> list[PlanRecipe]:
        return []

    def build(self, repository: Path, recipes: Sequence[PlanRecipe], report: Callable[[str], None]) -> None:
        """There are no recipes."""


RUNTIME = OnnxRuntime()
