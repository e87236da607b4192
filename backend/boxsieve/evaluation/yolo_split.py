"""The photos that `val` in a `data.yaml` stands for, so that a whole data set is not scored on its training photos."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.text_files import naming, read_text
from boxsieve.evaluation.file_names import files_named


class Split(NamedTuple):
    photos: Sequence[Path]
    missing: list[str] | None = None  # known only where the photos are listed


def validation_split(entries: Sequence[str], roots: Sequence[Path], folder: Path, photos: Sequence[Path]) -> Split:
    """Each entry is a folder or a list of photos, below one of `roots`. If none leads into `folder`, take all of it."""
    places = [place for entry in entries if entry and (place := _located(entry, roots))]
    folders = [inside for place in places if place.is_dir() and (inside := _seen_from(folder, place))]
    listed = [name for place in places if place.is_file() for name in _listed(place)]
    files = files_named(listed, folder, photos)
    wanted = {file.resolve() for file in files if file}
    chosen = [photo for photo in photos if any(map(photo.is_relative_to, folders)) or photo.resolve() in wanted]
    if folders and not chosen:
        raise BoxsieveError(f"found no photo in {folders[0]}, the data set's val: pass the folder to score")
    if not chosen:
        return Split(photos)
    return Split(chosen, [name for name, file in zip(listed, files, strict=True) if file is None] if listed else None)


def _listed(path: Path) -> list[str]:
    with naming(path):
        names = [name for line in read_text(path).splitlines() if (name := line.strip())]
    return [str(_located(name, [path.parent]) or name) for name in names]


def _located(entry: str, roots: Sequence[Path]) -> Path | None:
    entry = entry.replace("\\", "/")
    spellings = (entry.removeprefix("../"), entry)  # Roboflow writes ../valid/images for valid/images
    paths = (root / spelling for root in roots for spelling in spellings)
    return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)


def _seen_from(folder: Path, place: Path) -> Path | None:
    """Return `place` as a path that starts with `folder`, if it lies there."""
    for outer, inner in ((os.path.abspath(folder), place), (folder.resolve(), place.resolve())):
        if inner.is_relative_to(outer):
            return folder / inner.relative_to(outer)
    return None
