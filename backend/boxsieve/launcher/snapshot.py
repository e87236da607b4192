"""The repository that Triton sees: a private one, whose configs are fitted to this machine."""

import contextlib
import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.repositories import CONFIG_FILE, ConfigMessage, read_config
from boxsieve.launcher.tuning import tune


class ShownModel(NamedTuple):
    files: Path  # a model's folder
    config: ConfigMessage | None = None  # in place of the one there


class Snapshot:
    """Each model is a link, so that Triton never sees half of one."""

    def __init__(self, scratch: Path) -> None:
        self.folder, self._rewritten = scratch / "repository", scratch / "rewritten"
        self.folder.mkdir()
        self._rewritten.mkdir()

    def show(self, name: str, model: ShownModel) -> None:
        """Add a model, or replace the one of that name."""
        target = model.files.resolve()
        if model.config is not None:
            target = Path(tempfile.mkdtemp(dir=self._rewritten))
            (target / CONFIG_FILE).write_text(str(model.config), encoding="utf-8")
            for entry in model.files.resolve().iterdir():
                if entry.name != CONFIG_FILE:
                    (target / entry.name).symlink_to(entry)
        link = self._rewritten / "link"
        link.symlink_to(target)
        link.replace(self.folder / name)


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
