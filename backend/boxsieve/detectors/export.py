"""From a detector to a model repository that Triton loads as it is."""

import re
from collections.abc import Callable
from pathlib import Path

import onnx

from boxsieve.configs.config_text import write_model
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.core.files import link_or_copy
from boxsieve.detectors.configs import Target, model_configs
from boxsieve.detectors.fused_config import Config
from boxsieve.detectors.graphs import Tensor, declared_shape
from boxsieve.detectors.half_precision import to_half_precision
from boxsieve.detectors.options import BUILT_IN_DETECTORS, Options
from boxsieve.detectors.own_detector import own_pipeline
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.repository import replacing, write_marker
from boxsieve.tensorrt.build import GRAPH_FILE, PlanRecipe, build_plans, build_script, import_tensorrt
from boxsieve.tensorrt.script import BUILD_SCRIPT

_MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def export(
    detector: str,
    out: Path,
    options: Options,
    *,
    name: str | None = None,
    target: Target = "cpu",
    fp16: bool = False,
    build: bool = True,
    fuse: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> str:
    """Export a built-in detector or an ONNX file, and return the name of its photo model."""
    name = re.sub(r"^\W|[^\w.-]", "_", Path(detector).stem, flags=re.ASCII) if name is None else name
    if not _MODEL_NAME.fullmatch(name):
        raise BoxsieveError(f"--name: expected letters, digits, '_', '.' and '-', got {name!r}")
    if target == "tensorrt" and build:
        import_tensorrt()  # fail before the slow part

    with replacing(out) as repository:
        report(f"Exporting {detector}")
        pipeline = _pipeline(detector, options, target)
        for note in pipeline.notes:
            report(note)
        configs = model_configs(pipeline, name, target, fuse)
        for config in configs:
            # Triton needs the version folder, and git, zip and object stores drop an empty one.
            (write_model(repository, config) / "1" / ".keep").touch()
        recipes = _write_graphs(repository, pipeline, name, configs, fp16)
        if target == "tensorrt":
            (repository / BUILD_SCRIPT).write_text(build_script(recipes), encoding="utf-8")
            (repository / BUILD_SCRIPT).chmod(0o755)
            if build:
                report("Building the TensorRT plans, which can take minutes")
                build_plans(repository, recipes)
        write_marker(repository, name, target)
    return name


def _pipeline(detector: str, options: Options, target: Target) -> Pipeline:
    if detector in BUILT_IN_DETECTORS:
        return import_extra(f"boxsieve.detectors.{detector}", "export").pipeline(options)
    if not Path(detector).is_file():
        raise BoxsieveError(f"expected {', '.join(BUILT_IN_DETECTORS)} or the path of an ONNX file, got {detector!r}")
    return own_pipeline(Path(detector), options, target)


def _write_graphs(
    repository: Path, pipeline: Pipeline, name: str, configs: list[Config], fp16: bool
) -> list[PlanRecipe]:
    recipes = []
    for step in pipeline.steps:
        if isinstance(step, GraphStep):
            fused_in = [
                config["name"] for config in configs if step.name in config.get("parameters", {}).get("steps", ())
            ]
            folder, *copies = [f"{model}/1/{step.name}" for model in fused_in] or [f"{name}_{step.name}/1"]
            for each in (folder, *copies):
                (repository / each).mkdir(exist_ok=True)
            onnx.save(to_half_precision(step.graph) if fp16 else step.graph, repository / folder / GRAPH_FILE)
            for copy in copies:  # Triton may fetch a model's folder alone, as from an object store
                link_or_copy(repository / folder / GRAPH_FILE, repository / copy / GRAPH_FILE)
            dynamic = [Tensor.declared_by(info) for info in step.graph.graph.input if -1 in declared_shape(info)]
            ranges = {each.name: step.ranges[each.name] if step.ranges else [each.dims] * 3 for each in dynamic}
            recipes.append(PlanRecipe(folder, ranges, pipeline.max_batch_size, copies))
    return recipes
