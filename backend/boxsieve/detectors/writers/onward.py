"""Tensors of their own for an ensemble's later steps, where those would read what clients get too. See `ONWARD`."""

import onnx

from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.steps.model_config import ONWARD


def with_onward_tensors(pipeline: Pipeline) -> Pipeline:
    public = {each.source for each in (*pipeline.outputs.values(), *pipeline.tensor_model_outputs.values())}
    shared = public.intersection(source for step in pipeline.steps for source in step.sources.values())
    steps = []
    for step in pipeline.steps:
        step = step._replace(sources={key: x + ONWARD if x in shared else x for key, x in step.sources.items()})
        if isinstance(step, GraphStep):  # Triton's own TensorRT backend repeats no output, so the graph does
            for info in step.graph.graph.output:
                if f"{step.name}.{info.name}" in shared:
                    step = _repeating(step, info)
        steps.append(step)
    return pipeline._replace(steps=steps)


def _repeating(step: GraphStep, output: onnx.ValueInfoProto) -> GraphStep:
    name, model, largest = output.name + ONWARD, onnx.ModelProto(), step.largest_outputs
    if any(info.name == name for info in step.graph.graph.output):
        return step
    model.CopyFrom(step.graph)
    model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
    model.graph.output.append(onnx.helper.make_value_info(name, output.type))
    return step._replace(graph=model, largest_outputs=largest and {**largest, name: largest[output.name]})
