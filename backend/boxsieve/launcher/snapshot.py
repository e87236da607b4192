"""The repository that Triton sees: a private one, which exports do not change and whose configs fit this machine."""

import contextlib
import copy
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER
from boxsieve.launcher.private_names import SLOTS, ShownModel, with_private_names
from boxsieve.launcher.repositories import CONFIG_FILE, Repositories, by_name, read_config
from boxsieve.launcher.tuning import tune
from boxsieve.repository.revisions import Revision, current_revisions, held


class HeldRevision(NamedTuple):
    repository: Path
    revision: Revision  # its folder is a copy
    slot: str
    hold: contextlib.ExitStack  # closing it removes the copy, and lets pruning have the original


class Snapshot(contextlib.ExitStack):
    """`served` holds the revision of each detector, and `shown` what is in `folder`. `close` lets go of the revisions.

    With `is_watched`, models have private names, and Triton may poll the folder.
    """

    def __init__(self, repositories: Repositories, scratch: Path, is_watched: bool) -> None:
        super().__init__()
        self.repositories, self._is_watched = repositories, is_watched
        self.folder, self._parts = scratch / "repository", scratch.resolve() / "parts"
        self.served: dict[str, HeldRevision] = {}
        self.shown: dict[str, ShownModel] = {}
        self._others: list[Path] = []  # the models that no export wrote
        self._rewritten: set[Path] = set()  # folders that hold a config of ours, and links to a model's files

    def take(self) -> None:
        self.folder.mkdir()
        self._parts.mkdir()
        self.callback(self._let_go)
        others = by_name(self.repositories.models)
        for repository in self.repositories.folders:
            for name, revision in current_revisions(repository).items():
                if any(others.get(model) == repository / model for model in revision.models):
                    self.served[name] = self.hold(repository, name)
                    for model in {*revision.models, *self.served[name].revision.models}:
                        others.pop(model, None)
        for name, folder in others.items():
            # A Triton that polls reloads a model when a file's links change, as they do during an export beside it.
            self._others.append(shutil.copytree(folder, self._new_part() / name) if self._is_watched else folder)
        self.show(self.models_with(self.served))

    def hold(self, repository: Path, name: str) -> HeldRevision:
        """Copy a detector's current revision, for the slot that the served one does not have."""
        slot = SLOTS[name in self.served and self.served[name].slot == SLOTS[0]]
        with contextlib.ExitStack() as hold:
            folder = self._new_part()
            hold.callback(shutil.rmtree, folder, ignore_errors=True)
            revision = hold.enter_context(held(repository, name, folder))
            shutil.copyfile(repository / MARKER, folder / MARKER)
            return HeldRevision(repository, revision, slot, hold.pop_all())

    def models_with(self, revisions: Mapping[str, HeldRevision]) -> dict[str, ShownModel]:
        """Return what Triton must see, by name, to serve these revisions."""
        owners = {
            each.revision.folder / model: (name, each.slot)
            for name, each in revisions.items()
            for model in each.revision.models
        }
        folders = by_name([*self._others, *owners])
        if missing := [name for name in self.repositories.names or () if name not in folders]:
            raise BoxsieveError(f"it has no model {missing[0]}, which the server was told to serve")
        models = tuned({name: folders[name] for name in sorted(self.repositories.chosen_among(folders))})
        slots = {folder.name: slot for folder, slot in owners.items()}
        return with_private_names(models, slots) if self._is_watched else models

    def show(self, models: Mapping[str, ShownModel]) -> None:
        """Add these models, or replace those of their names. Each is a link, so that Triton never sees half of one."""
        for name, model in models.items():
            self._link(name, self._folder_of(model))
            self.shown[name] = model

    def hide(self, names: Iterable[str]) -> None:
        """A file takes each one's place. If an entry goes while Triton lists the folder, it unloads all its models."""
        for name in list(names):
            self._link(name, Path(os.devnull))
            del self.shown[name]

    def remove_unused(self) -> None:
        """Call this only when Triton has had time to see the last change."""
        unused = self._rewritten - {link.readlink() for link in self.folder.iterdir()}
        self._rewritten -= unused
        for folder in unused:
            shutil.rmtree(folder)

    def in_users_terms(self, text: str, *more: HeldRevision) -> str:
        """Put the repositories' own paths in place of their copies'."""
        for each in (*self.served.values(), *more):
            command = "boxsieve build "
            text = text.replace(f"{command}{each.revision.folder}", command + shlex.quote(str(each.repository)))
            text = text.replace(str(each.revision.folder), str(each.repository))
        return text

    def _let_go(self) -> None:
        for each in self.served.values():
            each.hold.close()

    def _folder_of(self, model: ShownModel) -> Path:
        if model.config is None:
            return model.files.resolve()
        folder = self._new_part()
        self._rewritten.add(folder)
        (folder / CONFIG_FILE).write_text(str(model.config), encoding="utf-8")
        for entry in model.files.resolve().iterdir():
            if entry.name != CONFIG_FILE:
                (folder / entry.name).symlink_to(entry)
        return folder

    def _link(self, name: str, target: Path) -> None:
        link = self._parts / "link"
        link.symlink_to(target)
        link.replace(self.folder / name)

    def _new_part(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._parts))


def tuned(models: Mapping[str, Path]) -> dict[str, ShownModel]:
    """A config that cannot be written back whole stays as it is: Triton may know more, or says what is wrong."""
    stored = {}
    for name, folder in models.items():
        with contextlib.suppress(BoxsieveError, OSError):
            stored[name] = read_config(folder, whole=True)
    configs = copy.deepcopy(stored)
    tune(configs)
    changed = {name: config for name, config in configs.items() if config != stored[name]}
    return {name: ShownModel(folder, changed.get(name)) for name, folder in models.items()}
