"""`boxsieve models`: list a repository's revisions."""

import argparse
import json
from pathlib import Path
from typing import Any

from boxsieve.cli import flags
from boxsieve.core.errors import BoxsieveError
from boxsieve.repository.revisions import Revision, all_revisions

_HASH_DIGITS = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", type=Path, metavar="DIR", help="a folder that export wrote")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each revision")


def run(arguments: argparse.Namespace) -> int:
    revisions = all_revisions(arguments.repository)
    if not revisions:
        raise BoxsieveError(f"{arguments.repository} holds no detector that export wrote")
    for line in [json.dumps(_fields(each)) for each in revisions] if arguments.json else _table(revisions):
        print(flags.printable(line))
    return 0


def _fields(revision: Revision) -> dict[str, Any]:
    keys = ("source", "sha256", "exported", "target", "fused", "command")
    recorded = {key: getattr(revision.manifest, key) for key in keys}
    return {"name": revision.name, "revision": revision.number, "current": revision.is_current, **recorded}


def _table(revisions: list[Revision]) -> list[str]:
    rows = [["NAME", "REVISION", "EXPORTED (UTC)", "TARGET", "SOURCE", "SHA256", "COMMAND"]]
    for each in revisions:
        manifest = each.manifest
        cells = (
            each.name,
            f"{each.number}{' (current)' if each.is_current else ''}",
            manifest.exported and manifest.exported.partition(".")[0].replace("T", " "),
            f"{manifest.target}{', fused' if manifest.fused else ''}",
            manifest.source and Path(manifest.source).name,
            manifest.sha256 and manifest.sha256[:_HASH_DIGITS],
            manifest.command,
        )
        rows.append([cell or "-" for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
