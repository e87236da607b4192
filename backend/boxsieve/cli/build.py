"""`boxsieve build`: build an export's plans again, for this machine's TensorRT and card."""

import argparse
from pathlib import Path

from boxsieve.cli import flags
from boxsieve.detectors.repository import read_marker
from boxsieve.tensorrt.build import PLAN_FILE, build_plans
from boxsieve.tensorrt.library import import_tensorrt, name_and_version
from boxsieve.tensorrt.script import read_recipes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", type=Path, metavar="DIR", help="an export with --target tensorrt")


def run(arguments: argparse.Namespace) -> int:
    recipes = read_recipes(arguments.repository)
    read_marker(arguments.repository)  # refuses a later format
    library = name_and_version(import_tensorrt())
    for recipe in recipes:
        flags.report(f"Building {recipe.folder}/{PLAN_FILE} with {library}, which can take minutes")
        build_plans(arguments.repository, [recipe])
    print(f"Built the plans of {arguments.repository} with {library}")
    return 0
