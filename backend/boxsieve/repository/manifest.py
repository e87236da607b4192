"""What export records: a manifest for each revision, and a marker for the repository."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxsieve import __version__
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import MARKER, replacing
from boxsieve.tensorrt.recipes import PlanRecipe

FORMAT_VERSION = 2
MANIFEST_SUFFIX = f".{MARKER}"


@dataclass(frozen=True)
class Manifest:
    """None stands for what format 1 did not record."""

    name: str
    revision: int
    target: str
    fused: bool
    models: Sequence[str] = ()
    source: str | None = None  # a file's path as it was given, or a built-in detector's name
    sha256: str | None = None  # of that file, or of a built-in detector's checkpoint
    exported: str | None = None  # ISO 8601, in UTC
    replaced: int | None = None  # the revision that was current before this one was added
    command: str | None = None
    flags: Mapping[str, Any] | None = None  # those that were given
    plans: Sequence[PlanRecipe] | None = ()
    files: Mapping[str, str] | None = None  # the SHA-256 of each that export wrote
    pipeline: Any = field(default=None, repr=False)  # see `detectors/stored_pipeline.py`

    @property
    def file_name(self) -> str:
        return self.name + MANIFEST_SUFFIX

    def write(self, folder: Path) -> None:
        fields = dataclasses.asdict(self) | {"plans": [recipe._asdict() for recipe in self.plans or ()]}
        _write_json(folder / self.file_name, fields)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            return cls(**fields | {"plans": [PlanRecipe.from_json(each) for each in fields["plans"]]})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BoxsieveError(f"{path} is not a manifest as export writes it ({error}): restore it") from error


def read_marker(repository: Path) -> dict[str, Any] | None:
    """Return None for a folder that export did not write."""
    try:
        marker = json.loads((repository / MARKER).read_bytes())
        version = marker["format_version"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    if version not in (1, FORMAT_VERSION):
        raise BoxsieveError(
            f"{repository} has format version {version}, and boxsieve {__version__} knows 1 and {FORMAT_VERSION}"
        )
    return dict(marker)


def write_marker(folder: Path, last_revisions: Mapping[str, int], script_sha256: str | None) -> None:
    """`last_revisions` outlives deleted detectors: clients key their labels by the number, so none is used twice."""
    fields = {"last_revisions": dict(sorted(last_revisions.items())), "build_script_sha256": script_sha256}
    _write_json(folder / MARKER, {"format_version": FORMAT_VERSION, "boxsieve_version": __version__, **fields})


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    """One line for each field, since a pipeline's anchors and class names would take thousands."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value, default=str)}" for key, value in fields.items())
    with replacing(path) as new:
        new.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
