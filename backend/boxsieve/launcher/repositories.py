"""Which models a server loads, and the repositories that it shows Triton."""

import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from boxsieve.core.errors import BoxsieveError, import_extra

CONFIG_FILE = "config.pbtxt"


class Repositories:
    """All models of these folders, or with `names` only those, and the steps of those that are ensembles."""

    def __init__(self, folders: Sequence[Path], names: Sequence[str] | None = None) -> None:
        for folder in folders:
            _check_repository(folder)
        self._folders, self._is_whole = folders, names is None
        self.models = [
            model for folder in folders for model in sorted(folder.iterdir()) if model.is_dir() and model.name[0] != "."
        ]
        if names is not None:
            chosen = self._with_their_steps(names)
            self.models = [model for model in self.models if model.name in chosen]

    def link_into(self, scratch: Path) -> Iterator[Path]:
        """Yield the folders for Triton, which hands a model's path to a shell unquoted: these have no spaces.

        Triton's own way to choose models would also let every client load and unload them.
        """
        for index, folder in enumerate(self._folders):
            shown = scratch / f"repository{index}"
            if self._is_whole:
                shown.symlink_to(folder.resolve())
            else:
                shown.mkdir()
                for model in self.models:
                    if model.parent == folder:
                        (shown / model.name).symlink_to(model.resolve())
            yield shown

    def may_have_ensemble(self) -> bool:
        """As of now, since Triton can be told to load models that came later."""
        models = [model for folder in self._folders for model in folder.glob("*")] if self._is_whole else self.models
        return any(mentions(model, "ensemble_scheduling") for model in models)

    def _with_their_steps(self, names: Sequence[str]) -> set[str]:
        known = sorted({model.name for model in self.models})
        if unknown := [name for name in names if name not in known]:
            raise BoxsieveError(
                f"there is no model {', '.join(map(repr, unknown))} in {', '.join(map(str, self._folders))}: "
                f"expected {'one of ' + ', '.join(known) if known else 'a repository with models'}"
            )
        chosen, waiting = set[str](), set(names)
        while waiting:  # a step may be an ensemble itself
            chosen |= waiting
            ensembles = [each for each in self.models if each.name in waiting and mentions(each, "ensemble_scheduling")]
            waiting = {step.model_name for each in ensembles for step in read_config(each).ensemble_scheduling.step}
            waiting -= chosen
        return chosen


def mentions(model: Path, field: str) -> bool:
    """Ask this before `read_config`, which needs an extra and takes a while to import."""
    config = model / CONFIG_FILE
    return config.is_file() and field.encode() in config.read_bytes()


def read_config(model: Path) -> Any:
    config = import_extra("tritonclient.grpc.model_config_pb2", "client").ModelConfig()
    text_format = importlib.import_module("google.protobuf.text_format")
    text = (model / CONFIG_FILE).read_text(encoding="utf-8", errors="replace")
    try:
        return text_format.Parse(text, config, allow_unknown_field=True)  # the server may be newer than the client
    except text_format.ParseError as error:
        raise BoxsieveError(f"cannot read {model / CONFIG_FILE}: {error}") from error


def _check_repository(folder: Path) -> None:
    if not folder.is_dir():
        raise BoxsieveError(f"{folder} is not a folder: expected a model repository")
    if (folder / CONFIG_FILE).exists():
        raise BoxsieveError(f"{folder} is one model: expected the repository that holds it")
