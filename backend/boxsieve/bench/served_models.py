"""The models and requests of the serving benchmark."""

import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxsieve.bench import inputs
from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import INSTANCES

Config = dict[str, Any]
BOXSIEVE, NOTHING, TORCHVISION = "boxsieve", "nothing", "torchvision"
_BOX_HEAD = {"nms": 0.5, "legacy_plus_one": False}


class Scenario(NamedTuple):
    """`models` and `schedules` name what is measured, and `configs` holds those and any steps of theirs."""

    name: str
    request: Callable[[int], dict[str, np.ndarray]]
    configs: list[Config]
    models: tuple[str, ...]
    schedules: tuple[str, ...] = ()


def write_repository(scenario: Scenario, folder: Path) -> None:
    for config in scenario.configs:
        model = write_model(folder, config)
        if config.get("backend") == "python":
            shutil.copy(Path(__file__).with_name("peer_model.py"), model / "1" / "model.py")


def _operator(name: str, operator: str, parameters: Mapping[str, Any], sent: Collection[str]) -> Config:
    """perf_analyzer cannot use shared memory on a model with optional inputs, so those not sent are left out."""
    config = operator_config(name, operator, parameters, instances=INSTANCES)
    return config | {"input": [tensor for tensor in config["input"] if tensor["name"] in sent]}


def _python(like: Config, name: str, job: str) -> Config:
    config = like | {"name": name, "backend": "python", "parameters": {"job": job}}
    return config | {"instance_group": [{"count": INSTANCES, "kind": "KIND_CPU"}]}


def _comparison(name: str, operator: str, parameters: Mapping[str, Any], request: Callable[..., Any]) -> Scenario:
    shipped = _operator(BOXSIEVE, operator, parameters, request(0))
    batching = shipped["dynamic_batching"]
    schedules: dict[str, Config] = {
        "unbatched": {"dynamic_batching": None},
        "delay_2ms": {"dynamic_batching": batching | {"max_queue_delay_microseconds": 2000}},
        "batch_4": {"max_batch_size": 4},
        "unbounded_queue": {"dynamic_batching": batching | {"default_queue_policy": None}},
        "one_instance": {"instance_group": [{"count": 1}]},
    }
    configs = [
        shipped,
        _python(shipped, NOTHING, NOTHING),
        _python(shipped, TORCHVISION, name) | schedules["unbatched"],
    ]
    configs += [shipped | {"name": schedule} | fields for schedule, fields in schedules.items()]
    return Scenario(name, request, configs, (BOXSIEVE, NOTHING, TORCHVISION), tuple(schedules))


def _rpn_request(seed: int) -> dict[str, np.ndarray]:
    return {name: inputs.rpn(1, seed)[name][0] for name in ("scores", "bbox_deltas", "im_shape")}


def _roi_head_request(seed: int) -> dict[str, np.ndarray]:
    return {name: inputs.roi_head(1, seed)[name] for name in ("scores", "boxes")}


def _ensemble_request(seed: int) -> dict[str, np.ndarray]:
    head, scores = inputs.roi_deltas(1, seed), inputs.roi_head(1, seed)["scores"]
    return {"rois": head["rois"][:, 1:], "deltas": head["deltas"], "im_info": head["im_info"][0], "scores": scores}


def _ensemble() -> Scenario:
    """Caffe2's box head: decode every class's box, then NMS."""
    decoding = {"weights": [10, 10, 5, 5], "legacy_plus_one": False}
    decode = _operator("decode", "bbox_transform", decoding, ("rois", "deltas", "im_info"))
    nms = _operator("nms", "box_with_nms_limit", _BOX_HEAD, ("scores", "boxes"))

    def step(model: Config) -> Config:
        input_map, output_map = (
            {tensor["name"]: tensor["name"] for tensor in model[side]} for side in ("input", "output")
        )
        output_map = {"box_out": "boxes"} if model is decode else output_map
        return {"model_name": model["name"], "model_version": -1, "input_map": input_map, "output_map": output_map}

    ensemble = {
        "name": BOXSIEVE,
        "platform": "ensemble",
        "max_batch_size": nms["max_batch_size"],
        "input": [tensor | {"allow_ragged_batch": None} for tensor in (*decode["input"], nms["input"][0])],
        "output": nms["output"],
        "ensemble_scheduling": {"step": [step(decode), step(nms)]},
    }
    return Scenario("ensemble", _ensemble_request, [decode, nms, ensemble], (BOXSIEVE,))


def scenarios() -> list[Scenario]:
    anchors = {"anchors": inputs.rpn(1, 0)["anchors"][0, 0], "anchor_strides": [16, 16]}
    return [
        _comparison("rpn", "generate_proposals", {"nms_thresh": 0.7, **anchors}, _rpn_request),
        _comparison("roi_head", "box_with_nms_limit", _BOX_HEAD, _roi_head_request),
        _ensemble(),
    ]
