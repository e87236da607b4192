"""What is known about a detector, and who says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import Facts, flag_of
from boxsieve.steps.canvas import Rounding

METADATA = "its metadata"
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
class Source(Facts):
    """An adapter fills in what its file says, and leaves the rest unknown. `overlay` lays the flags over that."""

    stride: int | None = None  # this and the next three as in `Canvas`
    short_edge: int | None = None
    long_edge: int | None = None
    rounding: Rounding | None = None
    pads_with_zeros: bool | None = None  # the tensor is 0 around the photo, whichever grey that is
    keypoint_shape: Sequence[Any] | None = None
    has_objectness: bool | None = None

    origins: Mapping[str, str] = field(default_factory=dict)  # of each known fact: a flag, or words as in `METADATA`
    # Facts that the file states in a form that cannot be served, with the refusal. Only a flag gets past one.
    obstacles: Mapping[str, str] = field(default_factory=dict)

    def knowing(self, origin: str, **facts: Any) -> Self:
        """Fill in those that are still unknown."""
        return self.taking(origin, **{name: value for name, value in facts.items() if getattr(self, name) is None})

    def taking(self, origin: str, **facts: Any) -> Self:
        """Overrule what is known. None makes a fact unknown."""
        origins = {name: each for name, each in self.origins.items() if name not in facts}
        origins |= {name: origin for name, value in facts.items() if value is not None}
        return replace(self, origins=origins, **facts)

    def needing_no_nms(self, origin: str) -> Self:
        """For a family without NMS, which gets it only from a flag that asks for it."""
        return self if self.is_told("iou_threshold", "agnostic") else self.knowing(origin, no_nms=True)

    def is_told(self, *names: str) -> bool:
        """Whether any of these facts comes from its own flag."""
        return any(self.origins.get(name) == flag_of(name) for name in names)

    def allow_only(self, names: Sequence[str], detector: str) -> None:
        """Refuse a flag that would do nothing, since its user expects it to do something."""
        for name in self.origins:
            if self.is_told(name) and name not in (*_FOR_EVERY_DETECTOR, *names):
                raise BoxsieveError(f"{flag_of(name)} does not apply to {detector}")

    def nms_parameters(self, score: str, iou: str, limit: str) -> dict[str, float]:
        """Return the thresholds and the limit that are known, under an operator's own keywords, and `no_nms`."""
        if self.no_nms and (self.iou_threshold is not None or self.agnostic):
            raise BoxsieveError(f"--{'agnostic' if self.agnostic else 'iou-threshold'} does not apply with --no-nms")
        known = {score: self.score_threshold, iou: self.iou_threshold, limit: self.max_detections}
        known["suppress"] = False if self.no_nms else None
        return {keyword: value for keyword, value in known.items() if value is not None}
