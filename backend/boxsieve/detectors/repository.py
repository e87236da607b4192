"""The folder that exports write: its marker, and how one detector joins the others in it."""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from boxsieve import __version__
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER, link_or_copy
from boxsieve.tensorrt.recipes import PlanRecipe
from boxsieve.tensorrt.script import BUILD_SCRIPT, build_script, read_recipes

FORMAT_VERSION = 1
SHARED_FILES = (MARKER, BUILD_SCRIPT)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Detector(NamedTuple):
    target: str
    models: list[str]


def write_marker(repository: Path, ensemble: str, target: str) -> None:
    """Mark a folder that holds one detector."""
    models = sorted(path.name for path in repository.iterdir() if path.name not in SHARED_FILES)
    _write_marker(repository, {ensemble: _Detector(target, models)})


def _write_marker(repository: Path, detectors: dict[str, _Detector]) -> None:
    *_, latest = detectors
    marker = {
        "format_version": FORMAT_VERSION,
        "boxsieve_version": __version__,
        "ensemble": latest,
        "target": detectors[latest].target,
        "contents": sorted(path.name for path in repository.iterdir() if path.name != MARKER),
        "detectors": {name: detector._asdict() for name, detector in detectors.items()},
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


def check_addable(new: Path, folder: Path) -> None:
    """Refuse now what `replacing` would refuse at its end, before the plans take their minutes."""
    with _locked(folder.resolve().parent):
        _kept_recipes(folder, _kept_detectors(new, folder))


@contextlib.contextmanager
def replacing(folder: Path, report: Callable[[str], None] = lambda _: None) -> Iterator[Path]:
    """Yield an empty folder for one detector and its marker.

    If the block succeeds, it gets the detectors of other names from `folder`, and takes its place in one step.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.parent):
        check_replaceable(folder)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.export-", dir=folder.parent))
    try:
        new = scratch / "new"  # unlike `scratch`, it gets the usual permissions
        new.mkdir()
        yield new
        with _locked(folder.parent):
            check_replaceable(folder)  # an export takes long enough for a folder to change
            earlier, kept = _detectors(folder), _kept_detectors(new, folder)
            if kept:
                _take_over(kept, folder, new)
            if not folder.exists():
                new.rename(folder)
            elif not _exchange(new, folder):
                _replace_in_two_steps(new, folder, scratch / "old")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    for name in earlier.keys() - kept.keys():
        report(f"Replaced the earlier {name} in {folder}")
    if kept:
        report(f"Kept {', '.join(kept)} in {folder}")


@contextlib.contextmanager
def _locked(parent: Path) -> Iterator[None]:
    """Lock the parent, which no swap replaces. A lock on a folder leaves no file, and ends with its process."""
    descriptor = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _detectors(repository: Path) -> dict[str, _Detector]:
    """Leave out the models that a user has deleted, and the detectors that have none left."""
    marker = read_marker(repository)
    if marker is None:
        return {}
    try:
        if "detectors" not in marker:  # from a release that wrote one detector to a folder
            models = [name for name in marker["contents"] if name not in SHARED_FILES]
            marker["detectors"] = {marker["ensemble"]: {"target": marker["target"], "models": models}}
        present = {path.name for path in repository.iterdir()}
        return {
            name: _Detector(entry["target"], models)
            for name, entry in marker["detectors"].items()
            if (models := sorted(present.intersection(entry["models"])))
        }
    except (LookupError, TypeError, AttributeError) as error:
        raise BoxsieveError(
            f"{repository / MARKER} does not list its detectors as export does: choose another folder"
        ) from error


def _kept_detectors(new: Path, folder: Path) -> dict[str, _Detector]:
    (added,) = _detectors(new)
    kept = {name: detector for name, detector in _detectors(folder).items() if name != added}
    for name, detector in kept.items():
        for model in detector.models:
            if (new / model).exists():  # the file system knows whether case matters
                raise BoxsieveError(
                    f"{added} needs a model {model}, which belongs to {name} in {folder}: "
                    "choose another --name, or another folder"
                )
    return kept


def _kept_recipes(folder: Path, kept: dict[str, _Detector]) -> list[PlanRecipe]:
    models = {model for detector in kept.values() if detector.target == "tensorrt" for model in detector.models}
    if not models or not (folder / BUILD_SCRIPT).exists():
        return []
    try:
        return [recipe for recipe in read_recipes(folder) if recipe.folder.partition("/")[0] in models]
    except BoxsieveError as error:
        raise BoxsieveError(f"undo the edits to {BUILD_SCRIPT}, or choose another folder: {error}") from error


def _take_over(kept: dict[str, _Detector], folder: Path, new: Path) -> None:
    """Link the files, since moving them would leave `folder` incomplete until the swap."""
    added = _detectors(new)
    models = {model for detector in kept.values() for model in detector.models}
    shutil.copytree(
        folder,
        new,
        symlinks=True,
        ignore=lambda parent, names: set(names) - models if Path(parent) == folder else (),
        copy_function=lambda source, target: link_or_copy(Path(source), Path(target)),
        dirs_exist_ok=True,
    )
    script = new / BUILD_SCRIPT
    if recipes := _kept_recipes(folder, kept) + (read_recipes(new) if script.exists() else []):
        script.write_text(build_script(recipes), encoding="utf-8")
        script.chmod(0o755)
    _write_marker(new, kept | added)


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
