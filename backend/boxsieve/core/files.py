"""Finding and writing files, as several layers do."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

MARKER = "boxsieve.json"  # Triton takes only the folders of a repository for models


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # as on mounted buckets and Windows shares
        with naming_failures(target):
            shutil.copyfile(source, target)


@contextlib.contextmanager
def naming_failures(path: Path | str) -> Iterator[None]:
    """A failed write, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield where to write, so that `path` ends up whole or as it was. It follows links, and keeps the mode."""
    with naming_failures(path):
        if path.exists() and not path.is_file():  # such as a pipe
            yield path
            return
        target = path.resolve()
        draft = target.with_name(f".boxsieve-{secrets.token_hex(8)}")
        try:
            draft.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def files_below(folder: Path) -> list[Path]:
    """Return all but the hidden ones, sorted. Links to folders are followed, since data sets are often made of them.

    A broken link and a folder that cannot be listed count as files, so that they fail when they are read.
    """
    files, waiting = [], [(folder, [folder.resolve()])]
    while waiting:
        parent, way = waiting.pop()
        try:
            entries = [entry for entry in os.scandir(parent) if not entry.name.startswith(".")]
        except PermissionError:
            files.append(parent)
            continue
        for entry in entries:
            path = parent / entry.name
            if not os.path.isdir(path):
                files.append(path)
                continue
            real = path.resolve()
            if not any(each.is_relative_to(real) for each in way):  # such a link leads in a circle
                waiting.append((path, [*way, real]))
    return sorted(files)
