"""Reading a repository's revisions. None of this writes to it."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import naming_failures
from boxsieve.repository import first_format
from boxsieve.repository.folders import is_locked, locked
from boxsieve.repository.manifest import MANIFEST_SUFFIX, Manifest, read_marker, sha256_of
from boxsieve.tensorrt.recipes import CHECKSUM_FILE, PLAN_FILE, PlanRecipe

HISTORY = "revisions"  # within the photo model. It sorts after the versions, of which Triton inspects the first


class Revision(NamedTuple):
    name: str
    number: int
    folder: Path  # holds its models
    is_current: bool
    manifest: Manifest

    @property
    def models(self) -> list[str]:
        """Without those that a user has deleted."""
        return sorted({*os.listdir(self.folder)}.intersection(self.manifest.models))

    def plans(self) -> Sequence[PlanRecipe]:
        """Return the recipes of the models that are left. Where the first is gone, the next has the same graph."""
        if self.manifest.plans is None:
            return first_format.plan_recipes(self.folder, self.models)
        recipes, models = [], self.models
        for recipe in self.manifest.plans:
            if folders := [each for each in recipe.folders if each.partition("/")[0] in models]:
                recipes.append(recipe._replace(folder=folders[0], copies=tuple(folders[1:])))
        return recipes

    def is_held(self) -> bool:
        return any(is_locked(self.folder / model) for model in self.models)

    def files(self) -> Iterator[Path]:
        """Yield the files and links of its models."""
        for model in self.models:
            for parent, folders, files in os.walk(self.folder / model):
                if Path(parent) == self.folder / self.name and self.is_current and HISTORY in folders:
                    folders.remove(HISTORY)
                links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
                yield from (Path(parent, name) for name in sorted(files + links))

    def users_files(self) -> list[str]:
        """Return the files that neither export nor a build of the plans left as they are. In format 1 that is all."""
        ours = dict(self.manifest.files or {})
        for recipe in self.plans() if self.manifest.files else ():
            if (checksum := self.folder / recipe.folder / CHECKSUM_FILE).is_file():
                ours[f"{recipe.folder}/{CHECKSUM_FILE}"] = sha256_of(checksum)
                built = checksum.read_text(errors="replace").partition(" ")[0]
                ours |= {f"{folder}/{PLAN_FILE}": built for folder in recipe.folders}
        paths = {path.relative_to(self.folder).as_posix(): path for path in self.files()}
        return [
            name
            for name, path in paths.items()
            if name not in ours or path.is_symlink() or sha256_of(path) != ours[name]
        ]


def current_revisions(repository: Path) -> dict[str, Revision]:
    """By name. A folder that export did not write has none."""
    if not repository.is_dir():
        return {}
    with locked(repository, fcntl.LOCK_SH):
        return read_current(repository)


def all_revisions(repository: Path) -> list[Revision]:
    """By name, and then by number."""
    with locked(repository, fcntl.LOCK_SH):
        return [each for name in read_current(repository) for each in read_revisions(repository, name)]


def read_recipes(repository: Path) -> list[PlanRecipe]:
    """Return how to build the plans of the current revisions."""
    return [recipe for each in current_revisions(repository).values() for recipe in each.plans()]


def _copy_file(source: Path, target: Path) -> None:
    """The mode stays behind, since the source may be read-only."""
    with naming_failures(target):
        shutil.copyfile(source, target)


@contextlib.contextmanager
def held(
    repository: Path, name: str, into: Path, copy_file: Callable[[Path, Path], None] = _copy_file
) -> Iterator[Revision]:
    """Copy a detector's current models, and keep that revision from being pruned until the block ends.

    Hard links would not do for a server: an edit would reach them, and Triton takes a new link to a file for an edit.
    """

    def copy(source: Path, target: Path) -> None:
        target.mkdir()
        for path in source.iterdir():
            if path.is_file():
                copy_file(path.resolve(), target / path.name)
            elif path.is_symlink() and path.is_dir():  # it may lead to a whole data set, or in a circle
                stays_within = path.resolve().is_relative_to(repository.resolve())
                (target / path.name).symlink_to(path.readlink() if stays_within else path.resolve())
            elif path.is_dir() and path != repository / name / HISTORY:
                copy(path, target / path.name)

    with contextlib.ExitStack() as locks:
        with locked(repository, fcntl.LOCK_SH):
            revision = read_current(repository).get(name)
            if revision is None:
                raise BoxsieveError(f"{repository} has no detector {name!r}")
            into.mkdir(parents=True, exist_ok=True)
            for model in revision.models:
                locks.enter_context(locked(repository / model, fcntl.LOCK_SH))  # it follows the folder's moves
                copy(repository / model, into / model)
            if (manifest := repository / revision.manifest.file_name).exists():
                copy_file(manifest, into / manifest.name)
        yield revision._replace(folder=into)


def read_current(repository: Path) -> dict[str, Revision]:
    """As `current_revisions`, for one who holds the repository's lock."""
    marker = read_marker(repository)
    if marker is None:
        return {}
    if marker["format_version"] == 1:
        manifests = first_format.manifests(repository, marker)
    else:
        paths = sorted(path for path in repository.glob(f"*{MANIFEST_SUFFIX}") if not path.name.startswith("."))
        manifests = [each for path in paths if (each := Manifest.read(path)).file_name == path.name]
    revisions = (Revision(each.name, each.revision, repository, True, each) for each in manifests)
    return {each.name: each for each in revisions if each.models}


def read_revisions(repository: Path, name: str) -> list[Revision]:
    """Return one detector's, oldest first, for one who holds the repository's lock."""
    revisions = [each for each in read_current(repository).values() if each.name == name]
    for path in (repository / name / HISTORY).glob(f"*/{name}{MANIFEST_SUFFIX}"):
        if str((manifest := Manifest.read(path)).revision) == path.parent.name:  # not a user's copy of the folder
            revisions.append(Revision(name, manifest.revision, path.parent, False, manifest))
    return sorted(revisions, key=lambda each: each.number)
