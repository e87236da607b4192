"""A model's config as Triton hands it over."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from boxsieve.core.errors import ConfigError
from boxsieve.steps.model_config import ModelConfig, tensor_configs
from boxsieve.tensorrt.recipes import PLAN_FILE


def read_config(arguments: Mapping[str, str]) -> ModelConfig:
    """Read the argument of `TritonPythonModel.initialize`."""
    config = json.loads(arguments["model_config"])
    on_gpu = arguments["model_instance_kind"] == "GPU"
    parameters = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
    if config.get("backend") == "tensorrt" or config.get("platform") == "tensorrt_plan":
        parameters["operator"] = "tensorrt"  # this Triton has no TensorRT backend of its own
        if config.get("default_model_filename", "") not in ("", PLAN_FILE) or config.get("cc_model_filenames"):
            raise ConfigError(f"expected the plan as {PLAN_FILE}, with no default_model_filename or cc_model_filenames")
    return ModelConfig(
        name=arguments["model_name"],
        parameters=parameters,
        inputs=tensor_configs([_as_received(each) for each in config["input"]]),
        outputs=tensor_configs(config["output"]),
        folder=Path(arguments["model_repository"]),
        version=arguments["model_version"],
        max_batch_size=int(config["max_batch_size"]),
        device_id=int(arguments["model_instance_device_id"]) if on_gpu else None,
        instances=sum(group["count"] for group in config.get("instance_group", ())) or 1,
        server_pid=os.getppid(),
    )


def _as_received(tensor: dict[str, Any]) -> dict[str, Any]:
    """With a `reshape`, an input's `dims` hold only for clients."""
    return tensor | {"dims": tensor["reshape"].get("shape", [])} if "reshape" in tensor else tensor
