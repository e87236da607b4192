"""TensorRT, which runs a plan that is built from each graph."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from boxsieve.configs.scheduling import QUEUE_TIMEOUT_SECONDS
from boxsieve.detectors.edits.box_products import without_box_products
from boxsieve.detectors.edits.half_precision import to_half_precision
from boxsieve.detectors.graphs import Tensor, declared_shape
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.library import import_tensorrt
from boxsieve.tensorrt.recipes import PlanRecipe


class TensorRt(Runtime):
    target, operator, on_gpu = "tensorrt", "tensorrt", True
    network_fields: Mapping[str, Any] = {
        "backend": "tensorrt",
        # The launcher turns the pinned pool off, so Triton's own backend would allocate such memory for each batch.
        "optimization": {"input_pinned_memory": {"enable": False}},
        # That backend ignores the parameter. Ours needs it, to get its inputs on the GPU.
        "parameters": {"FORCE_CPU_ONLY_INPUT_TENSORS": "no"},
    }
    timeout_seconds = QUEUE_TIMEOUT_SECONDS

    def check(self, options: Options, fp16: bool, build: bool) -> None:
        if build:
            import_tensorrt()

    def _edited_graph(self, step: GraphStep, fp16: bool) -> onnx.ModelProto:
        graph = super()._edited_graph(step._replace(graph=step.plan_graph or step.graph), fp16)
        if fp16 or step.from_file:  # before FP16, which takes every product that is left
            graph = without_box_products(graph)
        return to_half_precision(graph) if fp16 else graph

    def notes(self, pipeline: Pipeline) -> list[str]:
        graphs = (step for step in pipeline.steps if isinstance(step, GraphStep))
        return [*pipeline.notes, *(note for step in graphs for note in step.plan_notes)]

    def recipes(self, step: GraphStep, folders: Sequence[str], max_batch_size: int) -> list[PlanRecipe]:
        dynamic = [Tensor.declared_by(info) for info in step.graph.graph.input if -1 in declared_shape(info)]
        ranges = {each.name: step.ranges[each.name] if step.ranges else [each.dims] * 3 for each in dynamic}
        return [PlanRecipe(folders[0], ranges, max_batch_size, tuple(folders[1:]))]

    def build(self, repository: Path, recipes: Sequence[PlanRecipe], report: Callable[[str], None]) -> None:
        report("Building the TensorRT plans, which can take minutes")
        build_plans(repository, recipes)


RUNTIME = TensorRt()
