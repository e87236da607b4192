"""The edits that a step's graph gets before it is written, in order."""

from boxsieve.detectors.edits.batches import with_smaller_batches
from boxsieve.detectors.edits.box_products import without_box_products
from boxsieve.detectors.edits.byte_values import with_bytes_as_floats
from boxsieve.detectors.edits.half_precision import to_half_precision
from boxsieve.detectors.pipeline import GraphStep, Pipeline, Target


def with_edited_graphs(pipeline: Pipeline, target: Target, fp16: bool = False) -> Pipeline:
    steps = [_edited(step, target, fp16) if isinstance(step, GraphStep) else step for step in pipeline.steps]
    return pipeline._replace(steps=steps)


def _edited(step: GraphStep, target: Target, fp16: bool) -> GraphStep:
    graph = step.plan_graph if step.plan_graph and target == "tensorrt" else step.graph
    if step.fixed_batch and step.fixed_batch > 1:
        graph = with_smaller_batches(graph, step.fixed_batch)
    if step.from_file:  # after the batch edit, which gathers the input's bytes
        graph = with_bytes_as_floats(graph)
    if fp16 or (step.from_file and target == "tensorrt"):  # before FP16, which takes every product that is left
        graph = without_box_products(graph)
    if fp16:
        graph = to_half_precision(graph)
    return step._replace(graph=graph)
