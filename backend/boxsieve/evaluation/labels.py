"""Labelled photos, whichever format they came in."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

Id = int | str
_Schema = TypeVar("_Schema", bound=BaseModel)
_NAMES_SHOWN = 10


class Category(NamedTuple):
    """A class of the labels. The model's classes are matched to these by name."""

    id: Id
    name: str


@dataclass(frozen=True, slots=True)
class Annotation:
    """One labelled object."""

    category: int  # a place in `Labels.categories`
    box: Sequence[float]  # x, y, width, height
    area: float | None = None
    is_crowd: bool = False
    segmentation: Any = None  # polygons or run lengths as in COCO's JSON, unchecked until masks are scored
    keypoints: np.ndarray | None = None  # [P,3]: x, y, and 0 where the point is not labelled

    def scaled(self, width: int, height: int) -> Self:
        """From fractions of a photo to its pixels."""
        return replace(
            self,
            box=_scaled_points(self.box, width, height),
            segmentation=self.segmentation and [_scaled_points(each, width, height) for each in self.segmentation],
            keypoints=None if self.keypoints is None else self.keypoints * (width, height, 1),
        )


@dataclass(frozen=True)
class LabelledPhoto:
    id: Id
    path: Path
    annotations: Sequence[Annotation]
    stated_size: tuple[int, int] | None = None  # width and height
    in_fractions: bool = False

    def misfit(self, width: int, height: int) -> str | None:
        """Return an error if the labels are for another picture than the upright photo of this size."""
        if self.stated_size is None or self.stated_size == (width, height):
            return None
        is_turned = self.stated_size == (height, width)
        return (
            f"{self.path}: the photo is {width} x {height}, but its labels are for {self.stated_size[0]} x "
            f"{self.stated_size[1]}: {'do they ignore its EXIF rotation' if is_turned else 'is it a resized copy'}?"
        )

    def annotations_at(self, width: int, height: int) -> Sequence[Annotation]:
        return [each.scaled(width, height) for each in self.annotations] if self.in_fractions else self.annotations


@dataclass(frozen=True)
class Labels:
    categories: Sequence[Category]
    photos: Sequence[LabelledPhoto]
    missing_photos: Sequence[str] = ()  # as the labels name them
    unlabelled_photos: Sequence[Path] = ()  # in the folder, but no part of the labelled set
    keypoint_sigmas: Sequence[float] | None = None
    notes: Sequence[str] = ()
    files: Sequence[Path] = ()  # that the labels were read from


def validated(schema: type[_Schema], document: Any) -> _Schema:
    """Raise a `ValueError` of one line that names the first wrong value, as in `annotations[7].bbox[2]`."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [each for each in first["loc"] if each not in ("int", "str")]  # those name a member of a union
        place = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in keys).removeprefix(".")
        given = "" if first["type"] == "missing" else f", got {reprlib.repr(first['input'])}"
        raise ValueError(f"{place}: {first['msg'].lower()}{given}") from error


def some_of(names: Sequence[object]) -> str:
    """Name the first few of what may be thousands."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('s') else 's'}"


def enclosing_box(points: Any) -> list[float]:
    corners = np.asarray(points, float).reshape(-1, 2)
    return [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]


def _scaled_points(points: Sequence[float], width: int, height: int) -> list[float]:
    return (np.reshape(points, (-1, 2)) * (width, height)).ravel().tolist()
