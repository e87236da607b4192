"""A pipeline's models as files in a repository."""

from dataclasses import replace
from pathlib import Path

from boxsieve.configs.config_text import write_model
from boxsieve.core.files import link_or_copy, replacing
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.runtimes import runtime_for
from boxsieve.detectors.stored_pipeline import pipeline_as_data
from boxsieve.detectors.writers import ensemble, fused
from boxsieve.detectors.writers.onward import with_onward_tensors
from boxsieve.repository.manifest import Manifest
from boxsieve.steps import crops
from boxsieve.tensorrt.recipes import GRAPH_FILE


def write_models(repository: Path, pipeline: Pipeline, manifest: Manifest) -> Manifest:
    """Write the configs and the graphs that the manifest asks for, and return it with their pipeline and plans.

    The graphs must have had the edits of the manifest's runtime.
    """
    writer, runtime = fused if manifest.fused else ensemble, runtime_for(manifest.target)
    if not manifest.fused:
        pipeline = with_onward_tensors(pipeline)
    configs = writer.configs(pipeline, manifest.name, runtime, manifest.revision)
    for config in configs:
        # Triton needs the version folder, and git, zip and object stores drop an empty one.
        (write_model(repository, config) / "1" / ".keep").touch()
    plans, graph_files = [], {}
    for step in pipeline.steps:
        if isinstance(step, GraphStep):
            folders = writer.graph_folders(step, manifest.name, configs)
            if step.attachment:
                folders = [f"{each}/{crops.NETWORK}" for each in folders]
            _write_graph(step, [repository / each / GRAPH_FILE for each in folders])
            batch_size = step.attachment.batch_size if step.attachment else pipeline.max_batch_size
            plans += runtime.recipes(step, folders, batch_size)
            graph_files[step.name] = f"{folders[0]}/{GRAPH_FILE}"
    return replace(manifest, plans=plans, pipeline=pipeline_as_data(pipeline, graph_files))


def _write_graph(step: GraphStep, paths: list[Path]) -> None:
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(paths[0]) as new:
        new.write_bytes(step.graph.SerializeToString())
    for copy in paths[1:]:  # Triton may fetch a model's folder alone, as from an object store
        link_or_copy(paths[0], copy)
