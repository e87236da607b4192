"""TensorRT, which runs a plan that is built from each graph."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from boxsieve.configs.scheduling import QUEUE_TIMEOUT_SECONDS
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.edits.box_products import without_box_products
from boxsieve.detectors.edits.half_precision import to_half_precision, with_real_rounding
from boxsieve.detectors.graphs import Tensor, constants_of, declared_shape
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.library import import_tensorrt
from boxsieve.tensorrt.recipes import PlanRecipe

_INTEGER_OPERATORS = (
    "QLinear",
    "QGemm",
    "QAttention",
    "DynamicQuantize",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
)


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

    def tried_step(self, step: GraphStep, fp16: bool) -> GraphStep:
        edited = self.edited_step(step, fp16)
        return edited._replace(graph=with_real_rounding(edited.graph))

    def _edited_graph(self, step: GraphStep, fp16: bool) -> onnx.ModelProto:
        if cause := _unbuildable_quantisation(step.graph.graph):
            raise BoxsieveError(
                f"TensorRT cannot build this quantised graph, which has {cause}. Use --target cpu, or the graph from "
                "before quantising. Or quantise it to symmetric Q/DQ nodes with float biases: in ONNX Runtime's "
                "quantize_static, with extra_options={'ActivationSymmetric': True, 'QuantizeBias': False}"
            )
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


def _unbuildable_quantisation(graph: onnx.GraphProto) -> str | None:
    constants = constants_of(graph)
    for node in graph.node:
        if node.op_type.startswith(_INTEGER_OPERATORS):
            return f"a {node.op_type} node"
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        values, _, zero_point, *_ = (constants.get(name) for name in (*node.input, ""))
        if node.domain not in ("", "ai.onnx"):
            return f"a {node.op_type} node of {node.domain}"
        if values is not None and values.data_type == onnx.TensorProto.INT32:
            return f"a bias of 32-bit integers, {node.input[0]}"
        if zero_point is not None and numpy_helper.to_array(zero_point).any():
            return f"a zero point that is not 0, {node.input[2]}"
    return None


RUNTIME = TensorRt()
