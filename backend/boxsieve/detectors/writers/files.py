"""A pipeline's models as files in a repository."""

from pathlib import Path

import onnx

from boxsieve.configs.config_text import write_model
from boxsieve.core.files import link_or_copy
from boxsieve.detectors.graphs import Tensor, declared_shape
from boxsieve.detectors.pipeline import GraphStep, Pipeline, Target
from boxsieve.detectors.writers import ensemble, fused
from boxsieve.tensorrt.build import GRAPH_FILE, PlanRecipe


def write_models(repository: Path, pipeline: Pipeline, name: str, target: Target, fuse: bool) -> list[PlanRecipe]:
    """Write the configs and the graphs, and return how to build a plan from each graph."""
    writer = fused if fuse else ensemble
    configs = writer.configs(pipeline, name, target)
    for config in configs:
        # Triton needs the version folder, and git, zip and object stores drop an empty one.
        (write_model(repository, config) / "1" / ".keep").touch()
    return [
        _write_graph(repository, step, writer.graph_folders(step, name, configs), pipeline.max_batch_size)
        for step in pipeline.steps
        if isinstance(step, GraphStep)
    ]


def _write_graph(repository: Path, step: GraphStep, folders: list[str], max_batch_size: int) -> PlanRecipe:
    for each in folders:
        (repository / each).mkdir(exist_ok=True)
    folder, *copies = folders
    onnx.save(step.graph, repository / folder / GRAPH_FILE)
    for copy in copies:  # Triton may fetch a model's folder alone, as from an object store
        link_or_copy(repository / folder / GRAPH_FILE, repository / copy / GRAPH_FILE)
    dynamic = [Tensor.declared_by(info) for info in step.graph.graph.input if -1 in declared_shape(info)]
    ranges = {each.name: step.ranges[each.name] if step.ranges else [each.dims] * 3 for each in dynamic}
    return PlanRecipe(folder, ranges, max_batch_size, copies)
