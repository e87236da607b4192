"""Which models of its repositories a server loads, and their configs."""

import importlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from boxsieve.core.errors import BoxsieveError, import_extra

CONFIG_FILE = "config.pbtxt"
ConfigMessage: TypeAlias = Any  # a config as Triton's protobuf message

# Triton starts a Python model through a shell, with the model's path and name unquoted.
_SHELL_SYNTAX = re.compile(r"""[\s'"`$&;|<>()\\]|^#|\{(?=.*(,|\.\.).*\})""", re.ASCII)


class Repositories:
    """All models of these folders, or with `names` only those, and the steps of those that are ensembles."""

    def __init__(self, folders: Sequence[Path], names: Sequence[str] | None = None) -> None:
        for folder in folders:
            _check_repository(folder)
        self.folders, self.names = folders, names
        self.all_models = [
            model for folder in folders for model in sorted(folder.iterdir()) if model.is_dir() and model.name[0] != "."
        ]
        known = {model.name: model for model in self.all_models}
        if unknown := [name for name in names or () if name not in known]:
            raise BoxsieveError(
                f"there is no model {', '.join(map(repr, unknown))} in {', '.join(map(str, folders))}: "
                f"expected {'one of ' + ', '.join(sorted(known)) if known else 'a repository with models'}"
            )
        chosen = self.chosen_among(known)
        self.models = [model for model in self.all_models if model.name in chosen]

    def chosen_among(self, models: Mapping[str, Path]) -> set[str]:
        return set(models) if self.names is None else with_their_steps(self.names, models)

    def link_into(self, scratch: Path) -> list[Path]:
        """Return folders that follow the repositories as they change, and that a shell reads rightly."""
        links = [scratch / f"repository{index}" for index in range(len(self.folders))]
        for link, folder in zip(links, self.folders, strict=True):
            if self.names is None:
                link.symlink_to(folder.resolve())
            else:  # Triton's own way to choose models would also let every client load and unload them
                link.mkdir()
                for model in self.models:
                    if model.parent == folder:
                        (link / model.name).symlink_to(model.resolve())
        return links


def by_name(models: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for model in models:
        if not found.setdefault(model.name, model).samefile(model):
            raise BoxsieveError(f"{found[model.name]} and {model} have one name: expected each model's to be its own")
    return found


def with_their_steps(names: Iterable[str], models: Mapping[str, Path]) -> set[str]:
    """Return those of `models` that are named, or that run as a step of one, at any depth."""
    chosen, waiting = set[str](), set(names) & models.keys()
    while waiting:
        chosen |= waiting
        ensembles = [read_config(models[name]) for name in waiting if mentions(models[name], "ensemble_scheduling")]
        steps = {step.model_name for each in ensembles for step in each.ensemble_scheduling.step}
        waiting = (steps & models.keys()) - chosen
    return chosen


def mentions(model: Path, field: str) -> bool:
    """Ask this before `read_config`, which needs an extra and takes a while to import."""
    return field in _config_text(model)


def read_config(model: Path, *, whole: bool = False) -> ConfigMessage:
    """The server may be newer than the schema at hand. Fields that this lacks are left out, or with `whole` refused."""
    config = import_extra("tritonclient.grpc.model_config_pb2", "client").ModelConfig()
    text_format = importlib.import_module("google.protobuf.text_format")
    text = (model / CONFIG_FILE).read_text(encoding="utf-8", errors="replace")
    try:
        return text_format.Parse(text, config, allow_unknown_field=not whole)
    except text_format.ParseError as error:
        raise BoxsieveError(f"cannot read {model / CONFIG_FILE}: {error}") from error


def check_scratch(folder: Path) -> None:
    if syntax := _SHELL_SYNTAX.search(str(folder)):
        raise BoxsieveError(
            f"Triton cannot run models from {folder.parent}: set TMPDIR to a path without {syntax[0]!r}"
        )


def check_python_models(models: Sequence[Path], backends: Path) -> None:
    """Refuse the folders that Triton would never finish loading."""
    for model in models:
        backend = _field(model, "backend") or _field(model, "platform").removesuffix("_plan")
        runs_in_python = backend == "python" or (backend and (backends / backend / "model.py").is_file())
        if runs_in_python and (syntax := _SHELL_SYNTAX.search(model.name)):
            raise BoxsieveError(
                f"{model}: Triton cannot load a model with {syntax[0]!r} in its name: rename the folder"
            )
        if backend == "python":
            _check_own_code(model)


def _check_own_code(model: Path) -> None:
    file = _field(model, "default_model_filename") or "model.py"
    has_other_source = _field(model, "runtime") or _field(model, "platform")
    if not has_other_source and not any((version / file).exists() for version in model.iterdir()):
        raise BoxsieveError(
            f'{model}: its config says backend: "python", but no version folder has a {file}. '
            'For one of boxsieve\'s models, write backend: "boxsieve"'
        )


def _check_repository(folder: Path) -> None:
    if not folder.is_dir():
        raise BoxsieveError(f"{folder} is not a folder: expected a model repository")
    if (folder / CONFIG_FILE).exists():
        raise BoxsieveError(f"{folder} is one model: expected the repository that holds it")


def _field(model: Path, name: str) -> str:
    """Return a text field of the config, or "". Parsing it whole would need an extra that serving does without."""
    found = re.search(rf"""^[^#\n]*\b{name}\s*:\s*["']([\w.-]+)["']""", _config_text(model), re.MULTILINE)
    return found[1] if found else ""


def _config_text(model: Path) -> str:
    config = model / CONFIG_FILE
    return config.read_text(errors="replace") if config.is_file() else ""
