"""Building the plans of a repository that is in use."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.repository.folders import locked
from boxsieve.repository.revisions import Revision, held, read_revisions
from boxsieve.tensorrt.build import built_plan, write_plan
from boxsieve.tensorrt.recipes import PlanRecipe


def rebuild_plans(repository: Path, name: str, on_start: Callable[[PlanRecipe], None]) -> None:
    """A build takes minutes, in which an export may move the revision. Each plan still goes to its own graph."""
    with tempfile.TemporaryDirectory(prefix="boxsieve-build-") as folder, held(repository, name, Path(folder)) as copy:
        with locked(repository):
            recipes = _where_now(repository, copy).plans()
        for recipe in recipes:
            on_start(recipe)
            plan = built_plan(copy.folder, recipe)
            with locked(repository):
                write_plan(_where_now(repository, copy).folder, recipe, plan)


def _where_now(repository: Path, revision: Revision) -> Revision:
    for each in read_revisions(repository, revision.name):
        if (each.number, each.manifest.exported) == (revision.number, revision.manifest.exported):
            return each
    raise BoxsieveError(f"revision {revision.number} of {revision.name} was deleted during the build")
