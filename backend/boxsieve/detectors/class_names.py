"""Class names, from the files that users have: plain or numbered lines, YAML and JSON."""

import codecs
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from boxsieve.core.errors import BoxsieveError, import_extra

_KEYS = ("names", "id2label", "categories", "label_list")  # of Ultralytics, Hugging Face, COCO and PaddleDetection
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:(\s*[:,\t]|[.)]\s)|\s)\s*(\S.*)")
_UNUSED_CLASSES = ("N/A", "n/a", "???")


class NumberedNames(tuple[str, ...]):
    """Names in the order of their `ids`, which may have gaps, as COCO's do."""

    ids: tuple[int, ...]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Any, Any]]) -> Self:
        by_id: dict[int, str] = {}
        for number, name in pairs:
            if not _is_id(number):
                raise ValueError(f"expected class ids of 0 or more, got {reprlib.repr(number)}")
            if int(number) in by_id:
                raise ValueError(f"class {int(number)} is named twice")
            by_id[int(number)] = _name(name)
        names = cls(by_id[number] for number in sorted(by_id))
        names.ids = tuple(sorted(by_id))
        return names


def read_class_names(path: Path) -> tuple[str, ...]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell's `>` writes
    try:
        names = _parse(content.decode("utf-16" if is_utf16 else "utf-8-sig"), path.suffix.lower())
    except UnicodeDecodeError as error:
        raise BoxsieveError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise BoxsieveError(f"{path}: {error}") from error
    if not names:
        raise BoxsieveError(f"{path} is empty: expected one class name per line")
    return names


def names_by_class(
    names: Sequence[str], classes: int, advice: str = "", background: int | None = None
) -> Sequence[str]:
    """Return a name for each of a head's classes. It has one for each name, or one for each id up to the last."""
    check_class_count(names, classes, advice)
    if len(names) == classes or not isinstance(names, NumberedNames):
        return names
    by_id = dict(zip(names.ids, names, strict=True))
    if background in by_id:
        raise BoxsieveError(
            f"--class-names gives {by_id[background]!r} the id {background}, which is the background's: "
            f"list all {classes} classes in the model's order"
        )
    return [by_id.get(number, str(number)) for number in range(classes)]


def class_count(names: Sequence[str], known: int | None) -> int:
    """Return how many classes these names stand for: `known` if their ids run up to that, else one each."""
    by_id = names.ids[-1] + 1 if isinstance(names, NumberedNames) else None
    return known if known is not None and known == by_id else len(names)


def check_ids_are_places(names: Sequence[str] | None) -> None:
    """For a head that gives class ids, and not how many there are."""
    if isinstance(names, NumberedNames) and names.ids[-1] + 1 != len(names):
        raise BoxsieveError(
            f"--class-names has {len(names)} names with ids from {names.ids[0]} to {names.ids[-1]}: pass --num-classes "
            f"{names.ids[-1] + 1} if the model gives those ids, or --num-classes {len(names)} if it counts from 0"
        )


def check_class_count(names: Sequence[str], classes: int, advice: str = "") -> None:
    if class_count(names, classes) != classes:
        raise BoxsieveError(
            f"--class-names lists {len(names)} names, from {names[0]!r} to {names[-1]!r}, "
            f"but the model has {classes} classes{advice}"
        )


def _parse(text: str, suffix: str) -> tuple[str, ...]:
    if suffix == ".json" or re.match(r'\s*(\[\s*["{]|\{\s*")', text):
        return _from_document(json.loads(text))
    if suffix in (".yaml", ".yml") or re.search(r"^names:", text, re.MULTILINE):
        yaml = import_extra("yaml", "onnx")
        try:
            return _from_document(yaml.load(text, yaml.BaseLoader))  # every value stays text, also `no` and `007`
        except yaml.YAMLError as error:
            raise ValueError(f"it is not YAML: {' '.join(str(error).split())}") from error
    lines = [name for line in text.splitlines() if (name := line.strip())]
    return _from_numbered(lines) or tuple(lines)


def _from_numbered(lines: Sequence[str]) -> NumberedNames | None:
    """Return None where the numbers belong to the names, as in "20 km/h" and "30 km/h", or "1 euro" and "2 euro"."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if not lines or len(matches) < len(lines) or min(int(match[1]) for match in matches) > 1:
        return None
    if not all(match[2] for match in matches):  # only spaces part the two
        numbers, names = [match[1] for match in matches], [x[3] for x in matches if x[3] not in _UNUSED_CLASSES]
        if len(set(numbers)) < len(numbers) or len(set(names)) < len(names):
            return None
    return NumberedNames.of((match[1], re.sub(r"""^(["'])(.+)\1$""", r"\2", match[3])) for match in matches)


def _from_document(document: Any) -> tuple[str, ...]:
    key = next((x for x in _KEYS if isinstance(document, dict) and isinstance(document.get(x), list | dict)), None)
    if key is None:
        return _from_collection(document)
    names = _from_collection(document[key])
    if _is_id(count := document.get("nc")) and int(count) != len(names):
        raise ValueError(f"nc is {count}, but {key} has {len(names)}")
    return names


def _from_collection(names: Any) -> tuple[str, ...]:
    if isinstance(names, list):
        if names and all(isinstance(each, dict) for each in names):
            return NumberedNames.of((each.get("id"), each.get("name")) for each in names)
        return tuple(map(_name, names))
    if isinstance(names, dict) and all(map(_is_id, names)) and all(isinstance(x, str) for x in names.values()):
        return NumberedNames.of(names.items())
    if isinstance(names, dict) and "nc" not in names and all(map(_is_id, names.values())):
        return NumberedNames.of((number, name) for name, number in names.items())
    raise ValueError(f"expected a list of class names, or ids with names, by themselves or under {', '.join(_KEYS)}")


def _is_id(value: Any) -> bool:
    return isinstance(value, int | str) and re.fullmatch("[0-9]{1,9}", str(value)) is not None


def _name(value: Any) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError(f"expected each class name to be text, got {reprlib.repr(value)}")
    return str(value)
