"""A pipeline as two models that each run all their steps. `steps/fused.py` reads what this writes."""

from collections.abc import Mapping

from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.detectors.writers.step_configs import Config, network_scheduling, step_configs
from boxsieve.detectors.writers.wiring import photo_and_tensor_models, photo_wiring
from boxsieve.steps.photo_by_photo import PHOTO_BY_PHOTO

_ON_GPU = "FORCE_CPU_ONLY_INPUT_TENSORS"


def configs(pipeline: Pipeline, name: str, runtime: Runtime, revision: int) -> list[Config]:
    models = step_configs(pipeline, name, runtime, revision)
    ensembles = photo_and_tensor_models(pipeline, name, models, photo_wiring(pipeline))
    photo_model, tensor_model = (_fused(ensemble, models, runtime) for ensemble in ensembles)
    if pipeline.canvas.follows_photo:
        photo_model["parameters"][PHOTO_BY_PHOTO] = True
    return [photo_model, tensor_model]


def graph_folders(step: GraphStep, _: str, models: list[Config]) -> list[str]:
    return [f"{model['name']}/1/{step.name}" for model in models if step.name in model["parameters"]["steps"]]


def _fused(ensemble: Config, steps: Mapping[str, Config], runtime: Runtime) -> Config:
    """`steps` holds each step's own model by the step's name."""
    names = {model["name"]: name for name, model in steps.items()}
    wiring = {names[step["model_name"]]: step for step in ensemble["ensemble_scheduling"]["step"]}
    parameters = {"operator": "fused", "steps": list(wiring), **ensemble.get("parameters", {})}
    for name, step in wiring.items():
        model = steps[name]
        own = {key: value for key, value in model["parameters"].items() if key != _ON_GPU}
        own.setdefault("operator", runtime.operator)  # a network's own model may name another backend instead
        own |= {f"{side}s": _wired(model[side], step[f"{side}_map"]) for side in ("input", "output")}
        parameters |= {f"{name}.{key}": value for key, value in own.items()}
    if runtime.on_gpu and all(tensor["data_type"] != "TYPE_STRING" for tensor in ensemble["input"]):
        parameters[_ON_GPU] = "no"
    kept = {key: ensemble[key] for key in ("max_batch_size", "input", "output")}
    return {
        "name": ensemble["name"],
        "backend": "boxsieve",
        **kept,
        **network_scheduling(runtime),
        "parameters": parameters,
    }


def _wired(tensors: list[Config], names: Mapping[str, str]) -> list[Config]:
    return [
        {key: tensor[key] for key in ("name", "data_type", "dims")} | {"tensor": names[tensor["name"]]}
        for tensor in tensors
        if tensor["name"] in names
    ]
