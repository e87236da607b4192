"""The folder that an export writes: its marker, and how it replaces an earlier one."""

import contextlib
import ctypes
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boxsieve import __version__
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER

FORMAT_VERSION = 1
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_marker(repository: Path, ensemble: str, target: str) -> None:
    marker = {
        "format_version": FORMAT_VERSION,
        "boxsieve_version": __version__,
        "ensemble": ensemble,
        "target": target,
        "contents": sorted(path.name for path in repository.iterdir()),
    }
    (repository / MARKER).write_text(json.dumps(marker, indent=2) + "\n", encoding="utf-8")


def read_marker(repository: Path) -> dict[str, Any] | None:
    """Return None for a folder that export did not write."""
    try:
        marker = json.loads((repository / MARKER).read_bytes())
        version = marker["format_version"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    if version != FORMAT_VERSION:
        raise BoxsieveError(
            f"{repository} has format version {version}, and boxsieve {__version__} knows only {FORMAT_VERSION}"
        )
    return dict(marker)


def check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BoxsieveError(f"{folder} is not a folder")
    if folder.is_mount() or folder.samefile("."):
        raise BoxsieveError(f"{folder} is a mount point or the current folder, so export to a folder inside it")
    present = {path.name for path in folder.iterdir()}
    marker = read_marker(folder)
    if present and marker is None:
        raise BoxsieveError(f"{folder} is not empty, and export did not write it: choose another folder")
    if marker is not None and (added := sorted(present - {MARKER, *marker.get("contents", ())})):
        raise BoxsieveError(f"{folder} holds {added[0]}, which export did not write: move it, or choose another folder")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, in one step, if the block succeeds."""
    check_replaceable(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.export-", dir=folder.parent))
    try:
        new = scratch / "new"  # unlike `scratch`, it gets the usual permissions
        new.mkdir()
        yield new
        check_replaceable(folder)  # an export takes long enough for a folder to change
        if not folder.exists():
            new.rename(folder)
        elif not _exchange(new, folder):
            _replace_in_two_steps(new, folder, scratch / "old")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, where the system can: Linux on a local file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None
        and rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
    )


def _replace_in_two_steps(new: Path, folder: Path, old: Path) -> None:
    try:
        folder.rename(old)
        new.rename(folder)
    finally:
        if not folder.exists():
            old.rename(folder)
