"""Running a graph alone, for the reference that its plan is held to."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import link_or_copy, replacing
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.steps.plan_reference import REFERENCE_FILE, Arrays, PlanReference
from boxsieve.tensorrt.recipes import PlanRecipe

_NOISE = 0.01  # of an input's deviation: less than one of a photo's 256 levels
_SMALL_INPUT = 2**12  # values. Sizes and boxes get no noise, and are stored whole
_STORED_FEATURES = 2**16 + 1  # of another network's feature maps, which can be 100 MB


def references_of(pipeline: Pipeline, tensors: Arrays, runtime: Runtime, fp16: bool) -> list[PlanReference]:
    """Return one for each graph, from what the trial gave it. `tensors` are by their source."""
    steps = [step for step in pipeline.steps if isinstance(step, GraphStep)]
    networks = tuple(f"{step.name}." for step in steps)
    return [
        reference_of(
            step,
            {name: tensors[source] for name, source in step.sources.items()},
            runtime,
            fp16,
            features=[name for name, source in step.sources.items() if source.startswith(networks)],
        )
        for step in steps
    ]


def reference_of(
    step: GraphStep, inputs: Arrays, runtime: Runtime, fp16: bool, features: Collection[str] = ()
) -> PlanReference:
    """It is of the graph in its own precision, so FP16 is held to it here. Another network made the `features`."""
    reference = record(runtime.tried_step(step, fp16=False).graph, inputs, features)
    if fp16 and (difference := reference.difference(runner(runtime.tried_step(step, fp16).graph)(reference.feeds()))):
        raise BoxsieveError(f"in half precision, the {step.name} gives other answers: {difference}. Leave out --fp16")
    return reference


def write_reference(reference: PlanReference, repository: Path, recipe: PlanRecipe) -> None:
    with replacing(repository / recipe.folder / REFERENCE_FILE) as new:
        new.write_bytes(reference.to_bytes())
    for folder in recipe.copies:
        link_or_copy(repository / recipe.folder / REFERENCE_FILE, repository / folder / REFERENCE_FILE)


def record(graph: onnx.ModelProto, inputs: Arrays, features: Collection[str] = ()) -> PlanReference:
    stored = {name: x.ravel()[: _STORED_FEATURES if name in features else None] for name, x in inputs.items()}
    shapes = {name: np.array(x.shape) for name, x in inputs.items()}
    feeds = {name: np.resize(flat, shapes[name]) for name, flat in stored.items()}
    run, is_ranking = runner(graph), any(node.op_type == "TopK" for node in graph.graph.node)
    return PlanReference.of(stored, shapes, run(feeds), run({k: _noisy(x) for k, x in feeds.items()}), is_ranking)


def runner(graph: onnx.ModelProto) -> Callable[[Arrays], Arrays]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, dict(feeds)), strict=True))


def _noisy(array: np.ndarray) -> np.ndarray:
    if array.size <= _SMALL_INPUT or not (array.dtype.kind == "f" or array.dtype == np.uint8):
        return array
    noisy = array + np.random.default_rng(0).standard_normal(array.shape, np.float32) * _NOISE * array.std(dtype=float)
    return (noisy.round().clip(0, 255) if array.dtype == np.uint8 else noisy).astype(array.dtype)
