"""Text files that users write. A `ValueError` here does not name the file: `naming` adds that."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boxsieve.core.errors import BoxsieveError, import_extra

# Controls, line separators, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """Spell out what a terminal would obey, so that a name or label stays text, on one line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 as Windows PowerShell's `>` writes it."""
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error


def is_yaml(text: str, path: Path) -> bool:
    """Also a `data.yaml` that Notepad gave another ending."""
    return path.suffix.lower() in (".yaml", ".yml") or re.search(r"^names:", text, re.MULTILINE) is not None


def parse_yaml(text: str) -> Any:
    """Every value stays text, also `no` and `007`."""
    yaml = import_extra("yaml", "client")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML: {' '.join(str(error).split())}") from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn a complaint about the content of `path` into an error that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise BoxsieveError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise BoxsieveError(f"{path}: {error}") from error
