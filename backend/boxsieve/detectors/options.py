"""What a user can say about a detector. Each field is the `boxsieve export` flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.built_in_names import BUILT_IN_DETECTORS as BUILT_IN_DETECTORS
from boxsieve.steps.canvas import Filter, Resize

BoxFormat = Literal["xyxy", "yxyx", "cxcywh"]
BoxUnits = Literal["pixels", "normalized"]
ScoreFormat = Literal["probabilities", "logits", "softmax"]

DEFAULT_MAX_BATCH_SIZE = 8
_FOR_EVERY_DETECTOR = (
    "size",
    "class_names",
    "max_batch_size",
    "score_threshold",
    "iou_threshold",
    "max_detections",
    "filter",
)


@dataclass(frozen=True)
class Options:
    """None means that the flag was not given."""

    size: tuple[int, int] | None = None  # height, width
    class_names: tuple[str, ...] | None = None
    max_batch_size: int | None = None
    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    weights: Path | None = None

    size_range: Sequence[tuple[int, int]] | None = None  # the smallest and the largest
    resize: Resize | None = None
    pad_value: int | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    pixel_range: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    layout: str | None = None  # a key of `sources.layouts.LAYOUTS`
    num_classes: int | None = None
    extra_channels: int | None = None
    boxes_output: str | None = None
    box_format: BoxFormat | None = None
    box_units: BoxUnits | None = None
    score_format: ScoreFormat | None = None
    background_class: int | None = None
    filter: Filter | None = None
    no_nms: bool | None = None
    use_output: Sequence[str] | None = None
    head: Path | None = None
    classes: Sequence[int] | None = None
    agnostic: bool | None = None
    multi_label: bool | None = None

    def allow_only(self, names: Sequence[str], detector: str) -> None:
        """Refuse a flag that would do nothing, since its user expects it to do something."""
        for field in fields(self):
            if getattr(self, field.name) is not None and field.name not in (*_FOR_EVERY_DETECTOR, *names):
                raise BoxsieveError(f"--{field.name.replace('_', '-')} does not apply to {detector}")

    def nms_parameters(self, score: str, iou: str, limit: str) -> dict[str, float]:
        """Return the thresholds and the limit that were given, under an operator's own keywords, and `--no-nms`."""
        if self.no_nms and (self.iou_threshold is not None or self.agnostic):
            raise BoxsieveError(f"--{'agnostic' if self.agnostic else 'iou-threshold'} does not apply with --no-nms")
        given = {score: self.score_threshold, iou: self.iou_threshold, limit: self.max_detections}
        given["suppress"] = False if self.no_nms else None
        return {keyword: value for keyword, value in given.items() if value is not None}
