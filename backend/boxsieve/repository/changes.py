"""Adding a revision, and going back to one. All is written beside the repository first, and then moved in at once."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER, link_or_copy
from boxsieve.repository.folders import (
    DRAFT,
    PREVIOUS,
    locked,
    scratch_beside,
)
from boxsieve.repository.manifest import MANIFEST_SUFFIX, Manifest, read_marker, sha256_of
from boxsieve.repository.revisions import Revision, held, read_current, read_revisions
from boxsieve.repository.switch import check_names, make_current, next_number
from boxsieve.tensorrt.script import BUILD_SCRIPT

KEPT_REVISIONS = 3


@dataclass(frozen=True)
class Draft:
    """A revision that is being written. Each folder within `folder` is one of its models."""

    repository: Path
    name: str
    number: int
    folder: Path
    previous: Revision | None  # links to the files of the one that was current when this began: only read them
    keep: int
    report: Callable[[str], None]

    def check_names(self) -> None:
        """Refuse now what `commit` would refuse, before the plans take their minutes."""
        with locked(self.repository.parent):
            if self.repository.exists():
                check_names(self.repository, self.name, os.listdir(self.folder))

    def commit(self, manifest: Manifest) -> None:
        """Record the models and their files in the manifest, and make this the current revision."""
        replaced = self.previous.number if self.previous else None
        manifest = replace(manifest, models=sorted(os.listdir(self.folder)), replaced=replaced)
        new = Revision(self.name, self.number, self.folder, False, manifest)
        files = {path.relative_to(self.folder).as_posix(): sha256_of(path) for path in new.files()}
        replace(manifest, files=files, exported=datetime.now(UTC).isoformat(timespec="milliseconds")).write(self.folder)
        with locked(self.repository.parent):
            self.repository.mkdir(exist_ok=True)
            with locked(self.repository):
                _check_folder(self.repository)  # an export takes long enough for a folder to change
                if next_number(self.repository, self.name) > self.number:
                    raise BoxsieveError(f"another machine has exported {self.name} meanwhile: try again")
                make_current(self.repository, new, self.folder.parent, self.keep, self.report)
        self.report(f"The current revision of {self.name} is {self.number}")


@contextlib.contextmanager
def new_revision(
    repository: Path, name: str, keep: int = KEPT_REVISIONS, report: Callable[[str], None] = lambda _: None
) -> Iterator[Draft]:
    """Nothing changes until the draft is committed. Another draft of this name waits for the block's end."""
    if name in (MARKER, BUILD_SCRIPT) or name.endswith(MANIFEST_SUFFIX):
        raise BoxsieveError(f"--name: {name} is the name of a file in the repository, so choose another")
    repository = repository.resolve()
    repository.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another export of {name} to {repository}"
    with scratch_beside(repository, name, lambda: report(waiting)) as scratch:
        with locked(repository.parent):
            _check_folder(repository)
            number, previous = next_number(repository, name), None
            if name in read_current(repository):
                with held(repository, name, scratch / PREVIOUS, link_or_copy) as previous:
                    pass  # the links stay, and this export may prune the original
        (scratch / DRAFT).mkdir()
        yield Draft(repository, name, number, scratch / DRAFT, previous, keep, report)


def roll_back(
    repository: Path, name: str, to: int | None = None, report: Callable[[str], None] = lambda _: None
) -> Revision:
    """Make revision `to` current, or else the one that the current one replaced, if it is kept. Nothing is pruned."""
    repository = repository.resolve()
    with scratch_beside(repository, "") as scratch, locked(repository.parent), locked(repository):
        _check_folder(repository)
        current = read_current(repository)
        if name not in current:
            raise BoxsieveError(
                f"{repository} has no detector {name!r}: expected {' or '.join(current) or 'an export'}"
            )
        revisions = {each.number: each for each in read_revisions(repository, name)}
        older = [each for each in revisions if each < current[name].number]
        replaced = current[name].manifest.replaced  # those between the two were rolled back once already
        number = to or (replaced if replaced in older else max(older, default=0))
        if number not in revisions:
            wanted = f"revision {to}" if to else f"revision before the current one, {current[name].number}"
            raise BoxsieveError(f"{name} has no {wanted}: it has {', '.join(map(str, revisions))}")
        if not revisions[number].is_current:
            make_current(repository, revisions[number], scratch, len(revisions), report)
        return read_current(repository)[name]


def _check_folder(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BoxsieveError(f"{folder} is not a folder")
    if folder.is_mount():
        raise BoxsieveError(f"{folder} is a mount point, which cannot be swapped: use a folder inside the mount")
    if read_marker(folder) is None and any(folder.iterdir()):
        raise BoxsieveError(f"{folder} is not empty, and export did not write it: choose another folder")
