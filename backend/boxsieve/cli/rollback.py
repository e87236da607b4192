"""`boxsieve rollback`: make an earlier revision current."""

import argparse
import shlex
from pathlib import Path

from boxsieve.cli import flags
from boxsieve.repository.changes import roll_back
from boxsieve.tensorrt.recipes import PLAN_FILE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("repository", type=Path, metavar="DIR", help="a folder that export wrote")
    add("name", metavar="NAME", help="the detector")
    add("--to", type=flags.positive, metavar="N", help="any that is kept (default: the one before the current)")


def run(arguments: argparse.Namespace) -> int:
    revision = roll_back(arguments.repository, arguments.name, arguments.to, flags.report)
    origin = f", from {revision.manifest.source}" if revision.manifest.source else ""
    print(flags.printable(f"The current revision of {revision.name} is {revision.number}{origin}"))
    if not all((revision.folder / folder / PLAN_FILE).exists() for x in revision.plans() for folder in x.folders):
        flags.report(f"Its plans are not built yet: boxsieve build {shlex.quote(str(arguments.repository))}")
    return 0
