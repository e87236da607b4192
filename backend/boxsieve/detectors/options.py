"""What a user can say about a detector. Each field is the `boxsieve export` flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from boxsieve.steps.canvas import Filter, Resize

BoxFormat = Literal["xyxy", "yxyx", "cxcywh"]
BoxUnits = Literal["pixels", "normalized"]
ScoreFormat = Literal["probabilities", "logits", "softmax"]

# Each is a module beside this one, with a function `pipeline`. Listing them needs no torch.
BUILT_IN_DETECTORS = ("detr", "faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet")
DEFAULT_MAX_BATCH_SIZE = 8

YOLO_GREY = 114
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The values of `--preprocess`, as facts of a `Source`.
PRESETS: dict[str, dict[str, Any]] = {
    "yolo": {"resize": "letterbox", "rounding": "nearest", "channel_order": "rgb", "pixel_range": 1},
    "yolox": {"resize": "pad", "rounding": "yolox", "channel_order": "bgr", "pixel_range": 255},
    "imagenet": {
        "resize": "stretch",
        "channel_order": "rgb",
        "pixel_range": 1,
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
    },
}


@dataclass(frozen=True)
class Facts:
    """Those that a flag can state. None means unknown."""

    size: tuple[int, int] | None = None  # height, width
    class_names: Sequence[str] | None = None
    max_batch_size: int | None = None
    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    weights: Path | None = None

    preprocess: str | None = None  # a key of `PRESETS`
    size_range: Sequence[tuple[int, int]] | None = None  # the smallest and the largest
    resize: Resize | None = None
    pad_value: int | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    pixel_range: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    filter: Filter | None = None

    layout: str | None = None  # a key of `sources.layouts.LAYOUTS`
    num_classes: int | None = None
    extra_channels: int | None = None
    boxes_output: str | None = None
    box_format: BoxFormat | None = None
    box_units: BoxUnits | None = None
    score_format: ScoreFormat | None = None
    background_class: int | None = None
    no_nms: bool | None = None
    use_output: Sequence[str] | None = None
    head: Path | None = None
    classes: Sequence[int] | None = None
    agnostic: bool | None = None
    multi_label: bool | None = None


@dataclass(frozen=True)
class Options(Facts):
    """The flags that were given. Only `sources.overlay` reads them."""


def flag_of(fact: str) -> str:
    return f"--{fact.replace('_', '-')}"
