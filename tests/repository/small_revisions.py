"""Revisions whose models have a few bytes."""

from pathlib import Path

from boxsieve.core.files import replacing
from boxsieve.repository.changes import new_revision
from boxsieve.repository.manifest import Manifest
from boxsieve.repository.revisions import all_revisions, current_revisions
from boxsieve.tensorrt.recipes import PlanRecipe

ROOT = Path(__file__).parents[2]
PLAN = PlanRecipe("a/1", {}, 1, ("a_tensor/1",))


def add(out, name="a", *, keep=3, plans=(), before_commit=lambda: None):
    """Odd revisions have one model more. Each config holds its revision's number."""
    said = []
    with new_revision(out, name, keep, said.append) as draft:
        for model in (name, f"{name}_tensor", *[f"{name}_nms"] * (draft.number % 2)):
            (draft.folder / model / "1").mkdir(parents=True)
            (draft.folder / model / "1" / ".keep").touch()
            with replacing(draft.folder / model / "config.pbtxt") as config:
                config.write_text(str(draft.number))
        before_commit()
        draft.commit(Manifest(name, draft.number, "cpu", False, source=f"v{draft.number}.onnx", plans=plans))
    return "\n".join(said)


def numbers(out):
    return [each.number for each in all_revisions(out)]


def served(out):
    """Return the one revision that all folders at the top are of, having checked that none of it is missing."""
    (number,) = {int((path / "config.pbtxt").read_text()) for path in out.iterdir() if path.is_dir()}
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"a", "a_tensor", *["a_nms"] * (number % 2)}
    assert current_revisions(out)["a"].number == number
    return number


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
