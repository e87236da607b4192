"""An ensemble and its steps' configs as one model that runs them all. `steps/fused.py` reads what this writes."""

from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]
_ON_GPU = "FORCE_CPU_ONLY_INPUT_TENSORS"


def fused_config(ensemble: Config, steps: Mapping[str, Config], scheduling: Config) -> Config:
    """`steps` holds each step's own model by the step's name. `scheduling` is the queue and the instances."""
    names = {model["name"]: name for name, model in steps.items()}
    wiring = {names[step["model_name"]]: step for step in ensemble["ensemble_scheduling"]["step"]}
    parameters = {"operator": "fused", "steps": list(wiring), **ensemble.get("parameters", {})}
    for name, step in wiring.items():
        model = steps[name]
        own = {key: value for key, value in model["parameters"].items() if key != _ON_GPU}
        own.setdefault("operator", "tensorrt")  # the one step whose own model names another backend
        own |= {f"{side}s": _wired(model[side], step[f"{side}_map"]) for side in ("input", "output")}
        parameters |= {f"{name}.{key}": value for key, value in own.items()}
    if all(tensor["data_type"] != "TYPE_STRING" for tensor in ensemble["input"]):
        parameters[_ON_GPU] = "no"
    kept = {key: ensemble[key] for key in ("max_batch_size", "input", "output")}
    return {"name": ensemble["name"], "backend": "boxsieve", **kept, **scheduling, "parameters": parameters}


def _wired(tensors: list[Config], names: Mapping[str, str]) -> list[Config]:
    return [
        {key: tensor[key] for key in ("name", "data_type", "dims")} | {"tensor": names[tensor["name"]]}
        for tensor in tensors
        if tensor["name"] in names
    ]
