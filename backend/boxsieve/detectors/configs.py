"""A pipeline's Triton configs: the photo model and its twin, as ensembles with a model for each step, or fused."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from boxsieve.configs.ensemble_queues import fit_cuda_pool
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import QUEUE_TIMEOUT_SECONDS, scheduling
from boxsieve.detectors.fused_config import Config, fused_config
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.pipeline import NMS, PREPROCESS, GraphStep, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.step_limits import raised_limits
from boxsieve.steps import preprocess
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES, canvas_parameters, input_canvas_parameters
from boxsieve.steps.model_config import TensorConfig
from boxsieve.steps.pixel_tensors import PIXEL_TENSORS, PIXELS, PLACEMENT

Target = Literal["cpu", "tensorrt"]
Dims = tuple[int, ...]

_GRAPH_QUEUE_SIZE = 64  # each waiting request holds a whole canvas, or feature maps
_TIMEOUT_SECONDS = {"tensorrt": QUEUE_TIMEOUT_SECONDS, "cpu": 600}  # a photo can take a CPU seconds


def model_configs(pipeline: Pipeline, name: str, target: Target, fuse: bool = False) -> list[Config]:
    models = _step_configs(pipeline, name, target)
    twin_wiring = {step.name: dict(step.sources) for step in pipeline.steps}
    wiring = {PREPROCESS: {preprocess.INPUT: preprocess.INPUT}, **twin_wiring}
    wiring[NMS] = wiring[NMS] | tensors_of(PREPROCESS, "output_transform", "output_size")
    if not fuse and pipeline.canvas.dtype != "uint8":
        _hand_over_pixels(pipeline.canvas, models, wiring, target)
    photo = _ensemble_config(name, models, wiring, {preprocess.INPUT: preprocess.INPUT}, pipeline.outputs)
    twin = _ensemble_config(f"{name}_tensor", models, twin_wiring, pipeline.twin_inputs, pipeline.twin_outputs)
    if pipeline.class_names is not None:
        photo["parameters"] = twin["parameters"] = {"class_names": list(pipeline.class_names)}
    if fuse:
        return [fused_config(ensemble, models, _network_scheduling(target)) for ensemble in (photo, twin)]
    graphs = [step for step in pipeline.steps if isinstance(step, GraphStep)]
    largest_dims = {models[step.name]["name"]: step.largest_outputs or {} for step in graphs}
    return fit_cuda_pool([photo, twin, *models.values()], largest_dims)


def _step_configs(pipeline: Pipeline, name: str, target: Target) -> dict[str, Config]:
    models = {PREPROCESS: _preprocess_config(pipeline, f"{name}_{PREPROCESS}")}
    largest = _output_dims(PREPROCESS, models[PREPROCESS])
    for step in pipeline.steps:
        if isinstance(step, GraphStep):
            config = _graph_config(step, f"{name}_{step.name}", pipeline.max_batch_size, target)
            largest |= _output_dims(step.name, config, step.largest_outputs)
        else:
            config = _operator_config(step, f"{name}_{step.name}", pipeline.max_batch_size, target)
            config["parameters"] |= raised_limits(config, {key: largest[each] for key, each in step.sources.items()})
            largest |= _output_dims(step.name, config)
        models[step.name] = config
    return models


def _hand_over_pixels(
    canvas: Canvas, models: dict[str, Config], wiring: dict[str, dict[str, str]], target: Target
) -> None:
    """Edit an ensemble so that a photo leaves its first process as uint8 pixels, and not as a float canvas."""
    if target == "tensorrt":  # a plan has one input type, and the twin's is float: so normalise before it, on its GPU
        models[PREPROCESS]["instance_group"] = [models[PREPROCESS]["instance_group"][0] | {"kind": "KIND_GPU"}]
        return
    pixels = _served_tensors(PIXEL_TENSORS)
    models[PREPROCESS]["output"] += pixels
    for step, sources in wiring.items():
        if sources.get(IMAGES) == f"{PREPROCESS}.{IMAGES}":
            wiring[step] = {key: x for key, x in sources.items() if key != IMAGES} | tensors_of(
                PREPROCESS, PIXELS, PLACEMENT
            )
            model = models[step]
            model["input"] = [
                each | {"optional": each["name"] in (IMAGES, PIXELS, PLACEMENT) or None}
                for each in model["input"] + pixels
            ]
            model["parameters"] |= input_canvas_parameters(canvas)


def _output_dims(step: str, config: Config, known: Mapping[str, Dims] | None = None) -> dict[str, Dims]:
    declared = {each["name"]: tuple(each["dims"]) for each in config["output"]}
    return {f"{step}.{name}": dims for name, dims in (known or declared).items()}


def _preprocess_config(pipeline: Pipeline, name: str) -> Config:
    canvas = pipeline.canvas
    images = _tensor_configs([Tensor(IMAGES, np.dtype(canvas.dtype), canvas.shape)])
    return {
        "name": name,
        "backend": "boxsieve",
        "max_batch_size": pipeline.max_batch_size,
        "input": [{"name": preprocess.INPUT, "data_type": "TYPE_STRING", "dims": [1]}],
        "output": [*images, *_served_tensors(preprocess.GEOMETRY_OUTPUTS)],
        **scheduling(kind="KIND_CPU"),
        "parameters": {"operator": "preprocess", **canvas_parameters(canvas)},
    }


def _graph_config(step: GraphStep, name: str, max_batch_size: int, target: Target) -> Config:
    return {
        "name": name,
        "backend": "tensorrt" if target == "tensorrt" else "boxsieve",
        "max_batch_size": max_batch_size,
        "input": _tensor_configs(map(Tensor.declared_by, step.graph.graph.input)),
        "output": _tensor_configs(map(Tensor.declared_by, step.graph.graph.output)),
        **_network_scheduling(target),
        # Triton's own TensorRT backend ignores the parameter. Ours needs it, to get its inputs on the GPU.
        "parameters": {"FORCE_CPU_ONLY_INPUT_TENSORS": "no"} if target == "tensorrt" else {"operator": "onnx"},
    }


def _network_scheduling(target: Target) -> Config:
    kind: Literal["KIND_CPU", "KIND_GPU"] = "KIND_GPU" if target == "tensorrt" else "KIND_CPU"
    return scheduling(_TIMEOUT_SECONDS[target], _GRAPH_QUEUE_SIZE, kind=kind)


def _operator_config(step: OperatorStep, name: str, max_batch_size: int, target: Target) -> Config:
    config = operator_config(
        name,
        step.operator,
        step.parameters,
        ignore_request_parameters=step.name != NMS,
        input_dims=step.input_dims,
        max_batch_size=max_batch_size,
    )
    return config if target == "tensorrt" else config | scheduling(kind="KIND_CPU")


def _tensor_configs(tensors: Iterable[Tensor]) -> list[Config]:
    return [
        {"name": name, "data_type": f"TYPE_{dtype.name.upper().replace('FLOAT', 'FP')}", "dims": list(dims)}
        for name, dtype, dims in tensors
    ]


def _served_tensors(tensors: Mapping[str, TensorConfig]) -> list[Config]:
    return [{"name": name, "data_type": each.data_type, "dims": list(each.dims)} for name, each in tensors.items()]


def _ensemble_config(
    name: str,
    models: Mapping[str, Config],
    wiring: Mapping[str, Mapping[str, str]],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
) -> Config:
    """`wiring` gives each step's sources. Steps and outputs that lead to none of `outputs` are left out."""
    tensors = {f"{step}.{each['name']}": each for step, model in models.items() for each in model["output"]}
    for step, sources in wiring.items():  # a client may send any size that the reader takes
        for each in models[step]["input"]:
            if sources.get(each["name"]) in inputs.values():
                tensors[sources[each["name"]]] = {key: each[key] for key in ("name", "data_type", "dims")}
    public_names = {source: public for public, source in (*inputs.items(), *outputs.items())}

    steps, needed = [], set(outputs.values())
    for step, sources in reversed(list(wiring.items())):
        results = tensors_of(step, *(each["name"] for each in models[step]["output"]))
        if output_map := {key: public_names.get(each, each) for key, each in results.items() if each in needed}:
            needed.update(sources.values())
            input_map = {key: public_names.get(each, each) for key, each in sources.items()}
            steps.append(
                {
                    "model_name": models[step]["name"],
                    "model_version": -1,
                    "input_map": input_map,
                    "output_map": output_map,
                }
            )
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": models[NMS]["max_batch_size"],
        "input": [tensors[source] | {"name": public} for public, source in inputs.items()],
        "output": [tensors[source] | {"name": public} for public, source in outputs.items()],
        "ensemble_scheduling": {"step": steps[::-1]},
    }
