"""Folders that Triton would never finish loading, refused before it starts."""

import re
from collections.abc import Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.repositories import CONFIG_FILE

# Triton starts a Python model through a shell, with the model's path and name unquoted.
_SHELL_SYNTAX = re.compile(r"""[\s'"`$&;|<>()\\]|^#|\{(?=.*(,|\.\.).*\})""", re.ASCII)


def check_scratch(folder: Path) -> None:
    if syntax := _SHELL_SYNTAX.search(str(folder)):
        raise BoxsieveError(
            f"Triton cannot run models from {folder.parent}: set TMPDIR to a path without {syntax[0]!r}"
        )


def check_python_models(models: Sequence[Path], backends: Path) -> None:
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


def _field(model: Path, name: str) -> str:
    """Return a text field of the config, or "". Parsing it whole would need an extra that serving does without."""
    config = model / CONFIG_FILE
    text = config.read_text(errors="replace") if config.is_file() else ""
    found = re.search(rf"""^[^#\n]*\b{name}\s*:\s*["']([\w.-]+)["']""", text, re.MULTILINE)
    return found[1] if found else ""
