"""What a caller may ask of `detect` and `detect_many`."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from boxsieve.core.errors import BadTypeError, BadValueError
from boxsieve.ops.request_parameters import check_photo_parameters

TILE_OVERLAP = 0.3
_MOST_OVERLAP = 0.9
_PARAMETERS = ("score_threshold", "iou_threshold", "max_detections")


class DetectKeywords(TypedDict, total=False):
    """None leaves the default, which for the first three is the model's."""

    score_threshold: float | None
    iou_threshold: float | None
    max_detections: int | None
    classes: Iterable[str | int] | None  # only these, by name or id, chosen before NMS and the limit
    class_thresholds: Mapping[str | int, float] | None  # for these classes, in place of `score_threshold`
    tile: int | None  # the side of a tile, in the photo's pixels
    tile_overlap: float | None  # the least share of that side which neighbours have in common
    parameters: Mapping[str, Any] | None  # further request parameters, for an ensemble's own steps


class RequestOptions(NamedTuple):
    parameters: dict[str, str]  # of each request
    tile: int | None = None
    tile_overlap: float = TILE_OVERLAP


def read_options(keywords: DetectKeywords) -> RequestOptions:
    """A wrong value is refused once, here, and not with every photo."""
    for name in keywords.keys() - DetectKeywords.__annotations__.keys():
        raise BadTypeError(name, f"no such keyword: expected one of {', '.join(DetectKeywords.__annotations__)}")
    given = [
        *(keywords.get("parameters") or {}).items(),
        *(each for each in keywords.items() if each[0] in _PARAMETERS),
    ]
    # Older protocols have no float, and the backend reads numbers from strings too.
    parameters = {name: str(value) for name, value in given if value is not None}
    parameters |= _class_parameters(keywords.get("classes"), keywords.get("class_thresholds"))
    check_photo_parameters(parameters)
    tile, overlap = keywords.get("tile"), keywords.get("tile_overlap")
    if overlap is not None and not (isinstance(overlap, numbers.Real) and 0 <= overlap <= _MOST_OVERLAP):
        raise BadValueError("tile_overlap", f"expected a number from 0 to {_MOST_OVERLAP}, got {overlap!r}")
    return RequestOptions(
        parameters, None if tile is None else positive("tile", tile), TILE_OVERLAP if overlap is None else overlap
    )


def _class_parameters(classes: Any, thresholds: Any) -> dict[str, str]:
    """Names go as they are, since only the revision that answers knows their ids."""
    parameters = {}
    if classes is not None:
        listed = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
        parameters["classes"] = json.dumps([_name_or_id("classes", each) for each in listed])
    if thresholds is not None:
        if not isinstance(thresholds, Mapping):
            raise BadTypeError("class_thresholds", f"expected a dict from classes to numbers, got {thresholds!r}")
        keys = [_name_or_id("class_thresholds", each) for each in thresholds]
        texts = [key if isinstance(key, str) else f"#{key}" for key in keys]  # JSON's keys are text
        parameters["class_thresholds"] = json.dumps(dict(zip(texts, map(str, thresholds.values()), strict=True)))
    return parameters


def _name_or_id(keyword: str, value: Any) -> str | int:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    raise BadTypeError(keyword, f"expected class names or ids, got {value!r}")


def positive(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise BadValueError(name, f"expected a whole number from 1, got {value!r}")
    return int(value)
