"""All that export needs to know of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx

from boxsieve.detectors.edits.batches import with_smaller_batches
from boxsieve.detectors.edits.byte_values import with_bytes_as_floats
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.tensorrt.recipes import PlanRecipe


class Runtime(ABC):
    target: str  # its name for users
    operator: str  # the step that loads a network and runs it
    network_fields: Mapping[str, Any]  # of the config of a network's own model
    on_gpu: bool
    timeout_seconds: float  # in a network's queue

    @property
    def kind(self) -> Literal["KIND_CPU", "KIND_GPU"]:
        return "KIND_GPU" if self.on_gpu else "KIND_CPU"

    @abstractmethod
    def check(self, options: Options, fp16: bool, build: bool) -> None:
        """Refuse flags that do not apply, and a machine that cannot build, before the slow part."""

    def edited(self, pipeline: Pipeline, fp16: bool = False) -> Pipeline:
        """Return the pipeline with its graphs as they are written. Edit each only once."""
        steps = [self.edited_step(step, fp16) if isinstance(step, GraphStep) else step for step in pipeline.steps]
        return pipeline._replace(steps=steps)

    def edited_step(self, step: GraphStep, fp16: bool = False) -> GraphStep:
        return step._replace(graph=self._edited_graph(step, fp16), plan_graph=None)

    def tried_step(self, step: GraphStep, fp16: bool) -> GraphStep:
        """Return the edited step in a form in which ONNX Runtime computes as this runtime would."""
        return self.edited_step(step, fp16)

    def _edited_graph(self, step: GraphStep, fp16: bool) -> onnx.ModelProto:
        graph = step.graph
        if step.fixed_batch and step.fixed_batch > 1:
            graph = with_smaller_batches(graph, step.fixed_batch)
        if step.from_file:  # after the batch edit, which gathers the input's bytes
            graph = with_bytes_as_floats(graph)
        return graph

    def notes(self, pipeline: Pipeline) -> list[str]:
        """Return what the user should know about the result."""
        return list(pipeline.notes)

    @abstractmethod
    def recipes(self, step: GraphStep, folders: Sequence[str], max_batch_size: int) -> list[PlanRecipe]:
        """Return what has to be built from the graph that is in each of these folders."""

    @abstractmethod
    def build(self, repository: Path, recipes: Sequence[PlanRecipe], report: Callable[[str], None]) -> None: ...
