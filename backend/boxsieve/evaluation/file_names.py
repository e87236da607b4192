"""Which file a label means by a name, which was often written on another machine."""

import operator
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from boxsieve.client.inputs import is_named_as_photo
from boxsieve.core.files import files_below

_Key = TypeVar("_Key")


def photos_in(folder: Path) -> list[Path]:
    """Go by the names alone."""
    return [path for path in files_below(folder) if is_named_as_photo(path)]


def files_named(names: Sequence[str], folder: Path, files: Sequence[Path]) -> list[Path | None]:
    """Return the file for each name, or None where there is none or the name leaves doubt.

    A name is a path from `folder`. Failing that, it means the one of `files` whose path ends most like it, provided
    that one path is the other's end: `C:\\set\\val\\1.jpg` finds `1.jpg`, but `a/1.jpg` never finds `b/1.jpg`.
    """
    exact = [path if os.path.isfile(path := folder / name.replace("\\", "/")) else None for name in names]
    taken, by_last_part = set(exact), defaultdict(list)
    for file in files:
        if file not in taken:
            parts = _parts(os.path.abspath(file))
            by_last_part[parts[-1]].append((file, parts, len(file.relative_to(folder).parts)))

    files_of: dict[str, dict[Path, int]] = defaultdict(dict)
    names_of: dict[Path, dict[str, int]] = defaultdict(dict)
    for name in (name for name, path in zip(names, exact, strict=True) if path is None):
        wanted = _parts(name)
        for file, parts, depth in by_last_part[wanted[-1]] if wanted else ():
            shared = sum(takewhile(bool, map(operator.eq, reversed(wanted), reversed(parts))))
            if shared >= min(len(wanted), depth):
                files_of[name][file] = names_of[file][name] = shared
    best = {name: _only_best(candidates) for name, candidates in files_of.items()}
    found = {name: file for name, file in best.items() if file and _only_best(names_of[file]) == name}
    return [path or found.get(name) for name, path in zip(names, exact, strict=True)]


def _parts(name: str) -> tuple[str, ...]:
    """Windows and macOS ignore case, and macOS splits an accent from its letter."""
    return PureWindowsPath(unicodedata.normalize("NFC", name.strip()).casefold()).parts


def _only_best(ranks: dict[_Key, int]) -> _Key | None:
    highest = max(ranks.values())
    best = [key for key, rank in ranks.items() if rank == highest]
    return best[0] if len(best) == 1 else None
