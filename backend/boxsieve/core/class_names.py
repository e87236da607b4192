"""Class names, from the files that users have: plain or numbered lines, CSV, YAML and JSON."""

import csv
import io
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.text_files import is_yaml, naming, parse_json, parse_yaml, read_text

_KEYS = ("names", "id2label", "categories", "label_list")  # of Ultralytics, Hugging Face, COCO and PaddleDetection
_MARKED_LINE = re.compile(r"([0-9]{1,9})(?:(?:\.0+)?\s*[:,;\t]|[.)]\s)\s*(\S.*)")  # "0: person", "1. person"
_SPACED_LINE = re.compile(r"([0-9]{1,9})\s+(\S.*)")  # "0 person", but also "5 dollars"
_CELL_ID = re.compile(r"([0-9]{1,9})(?:\.0+)?")  # pandas writes the ids of a column that had a gap as floats
_HEADING = re.compile(
    r"(?:(?:class(?:es)?|labels?|categor(?:y|ies)|objects?|display|names?)[\s_-]?){1,2}", re.IGNORECASE
)


class ColumnOfNames(tuple[str, ...]):
    """A spreadsheet's one column. Only the number of classes can tell whether its first row is a heading."""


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
    if isinstance(names, ColumnOfNames):
        raise BoxsieveError(
            f"--class-names starts with {names[0]!r}, which may be a heading: remove it if it is, "
            f"and pass --num-classes, which is {len(names)} if it is a class"
        )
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
    if suffix in (".csv", ".tsv"):
        return _from_table(text)
    return _from_lines([name for line in text.splitlines() if (name := _plain(line))])


def _from_table(text: str) -> tuple[str, ...]:
    """Read a spreadsheet's column of names, or its ids and names in either order below any headings."""
    try:
        tables = [list(csv.reader(io.StringIO(text, None), delimiter=mark)) for mark in ",;\t"]
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from error
    # The right delimiter splits off ids, or else the empty cells with which a spreadsheet pads its rows.
    table = max(tables, key=lambda rows: (sum(map(_has_id, rows)), sum(len(row) > 1 for row in rows)))
    rows = [cells for row in table if (cells := _filled(row))]
    if all(len(row) == 1 for row in rows):
        has_heading = bool(rows and _HEADING.fullmatch(rows[0][0]))
        names = _from_lines([name for (name,) in rows[has_heading:]])
        return names if has_heading or isinstance(names, NumberedNames) else ColumnOfNames(names)
    start = next((place for place, row in enumerate(rows) if _has_id(row)), 0)
    heading, body = rows[start - 1] if start else [], rows[start:]
    readings = {(each.ids, each): each for column in (0, 1) if (each := _with_ids_in(column, body, heading))}
    if len(readings) > 1:  # the names are numbers too
        readings = {key: each for key, each in readings.items() if each.ids == tuple(range(len(each)))}
        if len(readings) != 1:
            raise ValueError(
                "either column could hold the class ids: list only the names, one per line, in a .txt file"
            )
    if not readings:
        wrong = next((row for row in body if len(row) != 2 or not _has_id(row)), body[0])
        raise ValueError(f"expected ids from 0 or 1, and a class id and a name in each row, got {reprlib.repr(wrong)}")
    return readings.popitem()[1]


def _with_ids_in(column: int, rows: Sequence[list[str]], heading: Sequence[str]) -> NumberedNames | None:
    """Further columns are passed over only where the heading says which holds the names."""
    if len(heading) > 2 and re.search("name|label", heading[1 - column], re.IGNORECASE):
        rows = [row[:2] for row in rows]
    ids = [int(match[1]) for row in rows if len(row) == 2 and (match := _CELL_ID.fullmatch(row[column]))]
    if len(ids) < len(rows) or min(ids) > 1:  # such numbers are something else, as each class's count of objects
        return None
    if min(ids) == 1 and heading and not any(map(_HEADING.fullmatch, heading)) and "id" not in str(heading).lower():
        raise ValueError(f"{heading} may be a heading, or class 0 without its id: remove it, or mend the id")
    if ids[-1] == sum(ids[:-1]) > len(ids) and rows[-1][1 - column].lower() in ("total", "sum"):
        raise ValueError(f"{rows[-1]} looks like the sum of the ids: remove it")
    return NumberedNames.of(zip(ids, (row[1 - column] for row in rows), strict=True))


def _has_id(row: Sequence[str]) -> bool:
    return len(row) > 1 and any(_CELL_ID.fullmatch(cell.strip()) for cell in row[:2])


def _filled(cells: Iterable[str]) -> list[str]:
    texts = list(map(_plain, cells))
    return texts[: max((place + 1 for place, text in enumerate(texts) if text), default=0)]


def _from_lines(lines: Sequence[str]) -> tuple[str, ...]:
    """Each line is a name, unless most start with ids."""
    matches = {line: match for line in lines if (match := _MARKED_LINE.fullmatch(line) or _SPACED_LINE.fullmatch(line))}
    pairs = [(int(matches[line][1]), matches[line][2]) for line in lines if line in matches]
    others = [line for line in lines if line not in matches and not line.startswith("# ")]
    if 2 * len(pairs) <= len(lines) or (first := min(pairs)[0]) > 1:
        return tuple(lines)
    if any(match.re is _SPACED_LINE for match in matches.values()) and ((others and first) or _are_amounts(pairs)):
        return tuple(lines)
    if others:
        raise ValueError(f"most lines start with a class id, but not {reprlib.repr(others[0])}: remove it, or add one")
    return NumberedNames.of((number, re.sub(r"""^(["'])(.+)\1$""", r"\2", name)) for number, name in pairs)


def _are_amounts(pairs: Sequence[tuple[int, str]]) -> bool:
    """Ids are distinct and leave few gaps, and their names differ. "1 euro", "2 euros" and "10 cents" are amounts."""
    numbers, units = {number for number, _ in pairs}, {name.removesuffix("s") for _, name in pairs}
    share = len(numbers) / (max(numbers) - min(numbers) + 1)  # COCO's ids fill 0.89 of their range
    if len(numbers) < len(pairs) or 2 * len(units) <= len(pairs) > 1 or (share < 0.5 and 0 not in numbers):
        return True
    if share < 0.75 or (len(units) < len(pairs) and 0 not in numbers and len(pairs) < 10):
        raise ValueError(
            f"the number in '{pairs[-1][0]} {pairs[-1][1]}' may be a class id or part of a name: "
            "put a colon after each id, or write the names as a JSON list"
        )
    return False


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
    return _plain(str(value))


def _plain(name: str) -> str:
    """Text from a web page or a spreadsheet has spaces that nobody could type in a request."""
    return name.replace("\N{NO-BREAK SPACE}", " ").strip()
