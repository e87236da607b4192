"""Class names, from the files that users have: plain or numbered lines, CSV, YAML and JSON."""

import csv
import io
import itertools
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.text_files import is_yaml, naming, parse_json, parse_yaml, read_text

_KEYS = ("names", "id2label", "categories", "label_list")  # of Ultralytics, Hugging Face, COCO and PaddleDetection
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:((?:\.0+)?\s*[:,;\t]|[.)]\s)|\s)\s*(\S.*)")
# Whole numbers first, since beside them 1.0 is a name. pandas writes the ids of a column that had a gap as floats.
_CELL_IDS = (re.compile("[0-9]{1,9}"), re.compile(r"[0-9]{1,9}(\.0+)?"))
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
    with naming(path):
        names = _parse(read_text(path), path)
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


def _parse(text: str, path: Path) -> tuple[str, ...]:
    suffix = path.suffix.lower()
    if suffix == ".json" or re.match(r'\s*(\[\s*["{]|\{\s*")', text):
        return _from_document(parse_json(text))
    if is_yaml(text, path):
        return _from_document(parse_yaml(text))
    if suffix in (".csv", ".tsv") and (names := _from_table(text)):
        return names
    lines = [name for line in text.splitlines() if (name := line.strip())]
    return _from_numbered(lines) or tuple(lines)


def _from_table(text: str) -> tuple[str, ...] | None:
    """Read a spreadsheet's column of names, or its ids and names in either order below any headings."""
    try:
        tables = [
            [cells for row in csv.reader(io.StringIO(text, None), delimiter=mark) if (cells := _filled(row))]
            for mark in ",;\t"
        ]
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from error
    for rows in tables:
        if all(len(row) == 1 for row in rows):
            continue
        for ids, column in itertools.product(_CELL_IDS, (0, 1)):
            starts = (place for place, row in enumerate(rows) if len(row) > 1 and ids.fullmatch(row[column]))
            start = next(starts, len(rows))
            heading, body = rows[start - 1] if start else [], rows[start:]
            if len(heading) > 2 and re.search("name|label", heading[1 - column], re.IGNORECASE):
                body = [row[:2] for row in body]
            if wrong := [row for row in body if len(row) != 2 or not ids.fullmatch(row[column])]:
                raise ValueError(f"expected a class id and a name in each row, got {reprlib.repr(wrong[0])}")
            if body:
                return NumberedNames.of((row[column].partition(".")[0], row[1 - column]) for row in body)
    is_one_column = all(len(row) == 1 for rows in tables for row in rows)
    names = [row[0] for row in min(tables, key=lambda rows: sum(len(row[0]) for row in rows))]
    return (_from_numbered(names) or tuple(names)) if is_one_column else None


def _filled(cells: Iterable[str]) -> list[str]:
    """Spreadsheets pad a row with empty cells."""
    texts = [cell.strip() for cell in cells]
    return texts[: max((place + 1 for place, text in enumerate(texts) if text), default=0)]


def _from_numbered(lines: Sequence[str]) -> NumberedNames | None:
    """Return None where the numbers belong to the names, as in "20 km/h" and "30 km/h", or "1 euro" and "2 euro"."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if 2 * len(matches) <= len(lines) or (first := min(int(match[1]) for match in matches)) > 1:
        return None
    others = [line for line in lines if not _NUMBERED_LINE.fullmatch(line) and not line.startswith("# ")]
    if not all(match[2] for match in matches):  # only spaces part the two
        numbers, names = [match[1] for match in matches], [x[3] for x in matches if x[3] not in _UNUSED_CLASSES]
        if len(set(numbers)) < len(numbers) or len(set(names)) < len(names) or (others and first == 1):
            return None
    if others:
        raise ValueError(f"most lines start with a class id, but not {reprlib.repr(others[0])}: remove it, or add one")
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
