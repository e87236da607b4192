"""The parameters that every operator model takes with a request. Others are left to an ensemble's other steps."""

import difflib
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from boxsieve.core.errors import BadValueError
from boxsieve.ops.overrides import Overrides, parameter_error

_RANGES = {
    "score_threshold": (-math.inf, math.inf, "a finite number"),
    "iou_threshold": (0, 1, "a number from 0 to 1"),
    "max_detections": (0, math.inf, "a whole number that is not negative"),
}
# A detector's scores are probabilities, where an operator's may be anything.
_PHOTO_RANGES = _RANGES | {"score_threshold": (0, 1, "a number from 0 to 1")}
_LONGEST_TEXT = 2**20
_LONGEST_ID = 9  # digits
_EXAMPLES = {"classes": '["person", 2]', "class_thresholds": '{"person": 0.6}'}

_THRESHOLD = "(thr|thres|thresh|threshold)"
# What other toolkits call each parameter, without case and punctuation. Ignoring one would give a wrong answer.
_OTHER_NAMES = {
    "score_threshold": f"(min)?(conf|confidence|score|scores)({_THRESHOLD})?|(det|detection|box)?{_THRESHOLD}",
    "iou_threshold": f"(nms)?iou{_THRESHOLD}?|nms|(nms|overlap){_THRESHOLD}",
    "max_detections": "max(num)?(dets?|detections?|(output)?boxes|results|perimg|totalsize)|keeptopk|detectionsperimg?",
    "classes": "(filter|only|allowed)?classes|class(ids?|filter)",
    "class_thresholds": f"(per)?class{_THRESHOLD}s?",
    "image_encoding": "imageencoding",
}


class ClassIds:
    """A model's classes, by the names and ids that a request may use. Ids are below `count`."""

    def __init__(self, names: Sequence[str], count: int) -> None:
        self._count, self._ids = len(names) or count, dict[str, list[int]]()
        for index, name in enumerate(names):
            self._ids.setdefault(name, []).append(index)

    def of(self, parameter: str, given: str | int) -> list[int]:
        """Text is a name before it is an id. `#2` is the id even where a class is called 2."""
        if isinstance(given, str):
            if given in self._ids:
                return self._ids[given]
            if not re.fullmatch(f"#?[0-9]{{1,{_LONGEST_ID}}}", given):
                raise parameter_error(parameter, f"no class is called {given!r:.80}: {self._advice(given)}")
            given = int(given.removeprefix("#"))
        if not 0 <= given < self._count:
            raise parameter_error(parameter, f"expected class ids from 0 to {self._count - 1}, got {given!r:.80}")
        return [given]

    def _advice(self, name: str) -> str:
        if not self._ids:
            return "the config of this model has no parameter class_names, so use ids"
        names = {each.casefold(): each for each in self._ids}
        nearest = difflib.get_close_matches(name[:80].casefold(), names, 3, cutoff=0)
        return f"the nearest are {', '.join(repr(names[each]) for each in nearest)}"


def read_overrides(parameters: Mapping[str, Any], ids: ClassIds) -> Overrides | None:
    if not parameters:
        return None
    values = _read(parameters, _RANGES)
    if "classes" in values:
        values["classes"] = tuple(sorted({each for given in values["classes"] for each in ids.of("classes", given)}))
    if "class_thresholds" in values:
        thresholds: dict[int, float] = {}
        for given, threshold in values["class_thresholds"]:
            for each in ids.of("class_thresholds", given):
                if thresholds.setdefault(each, threshold) != threshold:
                    raise parameter_error("class_thresholds", f"expected one threshold for {given!r:.80}, got two")
        values["class_thresholds"] = tuple(sorted(thresholds.items()))
    return Overrides(**values) if values else None


def check_photo_parameters(parameters: Mapping[str, Any]) -> None:
    """Refuse what no detector could mean, before any work is spent on the photo."""
    for name in parameters:
        if name not in _OTHER_NAMES and (meant := _meant_by(name[:80])):
            raise parameter_error(name, f"there is none of this name: use '{meant}'")
    _read(parameters, _PHOTO_RANGES)


def read_number(name: str, value: Any) -> float:
    return _number(name, value, _RANGES[name])


def _read(parameters: Mapping[str, Any], ranges: Mapping[str, tuple[float, float, str]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in parameters.items():
        if name in ranges:
            values[name] = _number(name, value, ranges[name])
        elif name == "classes":
            values[name] = _json(name, value, list)
            if not all(type(each) in (str, int) for each in values[name]):
                raise _not_like_the_example(name, value)
        elif name == "class_thresholds":
            pairs = _json(name, value, tuple)
            values[name] = [(key, _number(name, each, ranges["score_threshold"])) for key, each in pairs]
    return values


@functools.lru_cache(maxsize=256)
def _meant_by(name: str) -> str | None:
    letters = re.sub("[^a-z0-9]", "", name.lower())
    by_another_name = [ours for ours, pattern in _OTHER_NAMES.items() if re.fullmatch(pattern, letters)]
    return next(iter(by_another_name or difflib.get_close_matches(name.lower(), _OTHER_NAMES, 1, cutoff=0.9)), None)


def _number(name: str, value: Any, allowed: tuple[float, float, str]) -> float:
    low, high, expected = allowed
    try:
        number = float(value)  # strings too, since perf_analyzer has no float type
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if math.isfinite(number) and low <= number <= high and not isinstance(value, bool):
        if name != "max_detections":
            return number
        if number.is_integer():
            return int(number)
    raise parameter_error(name, f"expected {expected}, got {value!r:.80}")


def _json(name: str, text: Any, kind: type) -> Any:
    """An object comes as a tuple of pairs, so that a key which is there twice is seen."""
    if isinstance(text, str) and len(text) > _LONGEST_TEXT:
        raise parameter_error(name, f"expected at most {_LONGEST_TEXT:,} characters, got {len(text):,}")
    try:
        value = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise _not_like_the_example(name, text)
    return value


def _not_like_the_example(name: str, value: Any) -> BadValueError:
    return parameter_error(name, f"expected JSON text such as {_EXAMPLES[name]}, got {value!r:.80}")
