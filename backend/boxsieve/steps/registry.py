"""The steps that a config's `operator` can name."""

import pkgutil

from boxsieve.core.errors import ConfigError
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import BuiltStep, Resources
from boxsieve.steps.tensors import SERVED
from boxsieve.steps.totals import Stage

# Each class is imported when it is first asked for, so that an operator needs neither Pillow nor ONNX Runtime.
STEPS: dict[str, tuple[str, Stage]] = {
    "preprocess": ("preprocess:PreprocessStep", "scaling"),
    "onnx": ("onnx_step:OnnxStep", "network"),
    "tensorrt": ("plan_step:PlanStep", "network"),
    "keypoints": ("finish.keypoints:KeypointsStep", "finishing"),
    "heatmap_keypoints": ("finish.heatmap_keypoints:HeatmapKeypointsStep", "finishing"),
    "corners": ("finish.corners:CornersStep", "finishing"),
    "masks": ("finish.masks:MasksStep", "finishing"),
    "pasted_masks": ("finish.pasted_masks:PastedMasksStep", "finishing"),
    "crops": ("crops:CropsStep", "scaling"),
    "fused": ("fused:FusedStep", "finishing"),  # its own share is handing tensors on
    **dict.fromkeys(SERVED, ("operator_step:BatchedOperatorStep", "nms")),
}


def build_step(config: ModelConfig, resources: Resources) -> BuiltStep:
    name = config.parameter("operator", str)
    if name not in STEPS:
        raise ConfigError(f"parameter 'operator': expected {', '.join(STEPS)}; got {name!r}")
    if config.max_batch_size < 1 and name not in ("onnx", "tensorrt"):  # a network is held to its own shapes
        raise ConfigError("max_batch_size: expected at least 1, since every tensor is batch-first")
    path, stage = STEPS[name]
    step = pkgutil.resolve_name(f"boxsieve.steps.{path}")(config, resources)
    config.reject_unread_parameters()
    return BuiltStep(step, stage)
