"""Class names: a text file with one per line, in the order of the class ids."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError


def read_class_names(path: Path) -> tuple[str, ...]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell's `>` writes
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise BoxsieveError(f"{path} is not UTF-8 text: save it as UTF-8, with one class name per line") from error
    names = tuple(name for line in text.splitlines() if (name := line.strip()))
    if not names:
        raise BoxsieveError(f"{path} is empty: expected one class name per line")
    return names


def check_class_count(names: Sequence[str], classes: int, advice: str = "") -> None:
    if len(names) != classes:
        raise BoxsieveError(
            f"--class-names lists {len(names)} names, from {names[0]!r} to {names[-1]!r}, "
            f"but the model has {classes} classes{advice}"
        )
