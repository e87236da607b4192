"""The Triton config of each step. An ensemble serves them as they are, and a fused model holds them all."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import NETWORK_QUEUE_SIZE, scheduling
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.pipeline import PREPROCESS, Attachment, FinishStep, GraphStep, OperatorStep, Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.detectors.writers.step_limits import raised_limits
from boxsieve.steps import preprocess
from boxsieve.steps.canvas_config import IMAGES, canvas_parameters
from boxsieve.steps.finish.base import BOXES, SIZE, TRANSFORM
from boxsieve.steps.full_photos import FULL_PHOTO_TENSORS
from boxsieve.steps.further_inputs import FURTHER_INPUTS
from boxsieve.steps.model_config import ONWARD, REVISION, TensorConfig

Config = dict[str, Any]
Dims = tuple[int, ...]


def step_configs(pipeline: Pipeline, name: str, runtime: Runtime, revision: int) -> dict[str, Config]:
    models = {PREPROCESS: _preprocess_config(pipeline, f"{name}_{PREPROCESS}")}
    largest = _output_dims(PREPROCESS, models[PREPROCESS])
    for step in pipeline.steps:
        if isinstance(step, GraphStep) and step.attachment:
            config = _crops_config(step, step.attachment, f"{name}_{step.name}", models, runtime)
        elif isinstance(step, GraphStep):
            config = graph_config(step, f"{name}_{step.name}", pipeline.max_batch_size, runtime)
            largest |= _output_dims(step.name, config, step.largest_outputs)
        elif isinstance(step, FinishStep):
            config = _finish_config(step, f"{name}_{step.name}", models, runtime)
        else:
            config = _operator_config(step, f"{name}_{step.name}", pipeline, runtime)
            config["parameters"] |= raised_limits(config, {key: largest[each] for key, each in step.sources.items()})
        if not isinstance(step, GraphStep):
            _repeat_outputs(step.name, config, pipeline)
            largest |= _output_dims(step.name, config)
        models[step.name] = config
    models[pipeline.detection_step]["output"].append({"name": REVISION, "data_type": "TYPE_INT32", "dims": [1]})
    models[pipeline.detection_step]["parameters"][REVISION] = revision
    return models


def _repeat_outputs(step: str, config: Config, pipeline: Pipeline) -> None:
    read = {source for each in pipeline.steps for source in each.sources.values()}
    repeats = [each | {"name": each["name"] + ONWARD} for each in config["output"]]
    config["output"] += [each for each in repeats if f"{step}.{each['name']}" in read]


def _output_dims(step: str, config: Config, known: Mapping[str, Dims] | None = None) -> dict[str, Dims]:
    declared = {each["name"]: tuple(each["dims"]) for each in config["output"]}
    return {f"{step}.{name}": dims for name, dims in (known or declared).items()}


def _preprocess_config(pipeline: Pipeline, name: str) -> Config:
    canvas = pipeline.canvas
    images = _tensor_configs([Tensor(IMAGES, np.dtype(canvas.dtype), canvas.shape)])
    further = {  # with the type and size that the graph declares
        info.name: _tensor_configs([Tensor.declared_by(info)])[0]
        for step in pipeline.steps
        if isinstance(step, GraphStep)
        for info in step.graph.graph.input
        if info.name in FURTHER_INPUTS and step.sources[info.name] == f"{PREPROCESS}.{info.name}"
    }
    geometry = {each["name"]: each for each in served_tensors(preprocess.GEOMETRY_OUTPUTS)}
    full_photos = served_tensors(FULL_PHOTO_TENSORS) if pipeline.attached else []
    return {
        "name": name,
        "backend": "boxsieve",
        "max_batch_size": pipeline.max_batch_size,
        "input": [{"name": preprocess.INPUT, "data_type": "TYPE_STRING", "dims": [1]}],
        "output": [*images, *(geometry | further).values(), *full_photos],
        **scheduling(kind="KIND_CPU"),
        "parameters": {"operator": "preprocess", **canvas_parameters(canvas)},
    }


def graph_config(step: GraphStep, name: str, max_batch_size: int, runtime: Runtime) -> Config:
    return {
        "name": name,
        "backend": runtime.network_fields["backend"],
        "max_batch_size": max_batch_size,
        "input": _tensor_configs(map(Tensor.declared_by, step.graph.graph.input)),
        "output": _tensor_configs(map(Tensor.declared_by, step.graph.graph.output)),
        **network_scheduling(runtime),
        **copy.deepcopy(runtime.network_fields),
    }


def network_scheduling(runtime: Runtime) -> Config:
    return scheduling(runtime.timeout_seconds, NETWORK_QUEUE_SIZE, kind=runtime.kind)


def _operator_config(step: OperatorStep, name: str, pipeline: Pipeline, runtime: Runtime) -> Config:
    config = operator_config(
        name,
        step.operator,
        step.parameters,
        ignore_request_parameters=step.name != pipeline.detection_step,
        input_dims=step.input_dims,
        max_batch_size=pipeline.max_batch_size,
    )
    return config if runtime.on_gpu else config | scheduling(kind="KIND_CPU")


def _finish_config(step: FinishStep, name: str, earlier: Mapping[str, Config], runtime: Runtime) -> Config:
    made = _made_by(earlier)
    inputs: dict[str, Config] = {key: made[source] | {"name": key} for key, source in step.sources.items()}
    geometry = [made[f"{PREPROCESS}.{key}"] | {"optional": True} for key in (TRANSFORM, SIZE)]
    rows = {key: row._replace(dims=(inputs[BOXES]["dims"][0], *row.dims)) for key, row in step.rows.items()}
    on_gpu = step.has_kernel and runtime.on_gpu
    return {
        "name": name,
        "backend": "boxsieve",
        "max_batch_size": earlier[PREPROCESS]["max_batch_size"],
        "input": [*map(_ragged_if_free, inputs.values()), *geometry],
        "output": [*(inputs[key] for key in step.passes_on), *served_tensors(rows)],
        **scheduling(runtime.timeout_seconds, kind="KIND_GPU" if on_gpu else "KIND_CPU"),
        "parameters": {"operator": step.operator, **step.parameters}
        | ({"FORCE_CPU_ONLY_INPUT_TENSORS": "no"} if on_gpu else {}),
    }


def _crops_config(
    step: GraphStep, attachment: Attachment, name: str, earlier: Mapping[str, Config], runtime: Runtime
) -> Config:
    """The step holds its network, since a batch of photos has any number of crops, and perhaps none."""
    made = _made_by(earlier) | {preprocess.INPUT: earlier[PREPROCESS]["input"][0]}
    inputs = {key: made[source] | {"name": key} for key, source in step.sources.items()}
    images, values = _tensor_configs(map(Tensor.declared_by, (*step.graph.graph.input, *step.graph.graph.output)))
    crop = {"data_type": images["data_type"], "dims": images["dims"], **canvas_parameters(attachment.canvas)}
    return {
        "name": name,
        "backend": "boxsieve",
        "max_batch_size": earlier[PREPROCESS]["max_batch_size"],
        "input": list(map(_ragged_if_free, inputs.values())),
        "output": [values | {"name": attachment.output, "dims": [inputs[BOXES]["dims"][0], *values["dims"]]}],
        **network_scheduling(runtime),
        "parameters": {
            "operator": "crops",
            "margin": attachment.margin,
            "for_classes": attachment.for_classes,
            "network_batch_size": attachment.batch_size,
            "network.operator": runtime.operator,
            **{f"crop.{key}": value for key, value in crop.items()},
        },
    }


def _made_by(models: Mapping[str, Config]) -> dict[str, Config]:
    return {f"{step}.{each['name']}": each for step, model in models.items() for each in model["output"]}


def _ragged_if_free(tensor: Config) -> Config:
    return tensor | {"allow_ragged_batch": -1 in tensor["dims"] or None}


def _tensor_configs(tensors: Iterable[Tensor]) -> list[Config]:
    return [
        {"name": name, "data_type": f"TYPE_{dtype.name.upper().replace('FLOAT', 'FP')}", "dims": list(dims)}
        for name, dtype, dims in tensors
    ]


def served_tensors(tensors: Mapping[str, TensorConfig]) -> list[Config]:
    return [{"name": name, "data_type": each.data_type, "dims": list(each.dims)} for name, each in tensors.items()]
