"""`boxsieve build`: build an export's plans again, for this machine's TensorRT and card."""

import argparse
from pathlib import Path

from boxsieve.cli import flags
from boxsieve.core.errors import BoxsieveError
from boxsieve.repository.plans import rebuild_plans
from boxsieve.repository.revisions import current_revisions
from boxsieve.tensorrt.library import import_tensorrt, name_and_version
from boxsieve.tensorrt.recipes import PLAN_FILE, PlanRecipe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", type=Path, metavar="DIR", help="an export with --target tensorrt")


def run(arguments: argparse.Namespace) -> int:
    names = [name for name, revision in current_revisions(arguments.repository).items() if revision.plans()]
    if not names:
        raise BoxsieveError(f"{arguments.repository} has no plans to build: expected an export with --target tensorrt")
    library = name_and_version(import_tensorrt())

    def announce(recipe: PlanRecipe) -> None:
        flags.report(f"Building {recipe.folder}/{PLAN_FILE} with {library}, which can take minutes")

    for name in names:
        rebuild_plans(arguments.repository, name, announce)
    print(f"Built the plans of {arguments.repository} with {library}")
    return 0
