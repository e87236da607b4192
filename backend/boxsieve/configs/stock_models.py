"""The models of `model_repository/`. To rewrite it: python -m boxsieve.configs.stock_models model_repository"""

import sys
from pathlib import Path
from typing import Any

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.steps.tensors import SERVED


def _torchvision_anchors(size: int) -> list[list[int]]:
    half_sides = [(round(size / ratio**0.5 / 2), round(size * ratio**0.5 / 2)) for ratio in (0.5, 1, 2)]
    return [[-x, -y, x, y] for x, y in half_sides]


# What an operator needs to give a usable answer for boxes in pixels. All else keeps the operator's own default.
STOCK_PARAMETERS: dict[str, dict[str, Any]] = {
    "generate_fpn_proposals": {
        "anchors": [_torchvision_anchors(size) for size in (32, 64, 128, 256, 512)],
        "anchor_strides": [[stride, stride] for stride in (4, 8, 16, 32, 64)],
    },
    "retinanet_nms": {"nms_thresh": 0.5, "detections_per_im": 100},
    "tvm_nms": {"max_output_size": 100},
    "tvm_all_class_nms": {"max_output_boxes_per_class": 100, "iou_threshold": 0.5},
    "onnx_nms": {"max_output_boxes_per_class": 100, "iou_threshold": 0.5},
    "combined_nms": {"max_output_size_per_class": 100, "max_total_size": 100, "clip_boxes": False},
}


def stock_configs() -> dict[str, dict[str, Any]]:
    return {operator: operator_config(operator, operator, STOCK_PARAMETERS.get(operator)) for operator in SERVED}


def main() -> None:
    for config in stock_configs().values():
        # Triton needs the version folder, and neither git nor a wheel keeps an empty one.
        (write_model(Path(sys.argv[1]), config) / "1" / ".keep").touch()


if __name__ == "__main__":
    main()
