"""The files of a model repository that several layers know."""

import shutil
from pathlib import Path

MARKER = "boxsieve.json"  # Triton takes only the folders of a repository for models


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # as on mounted buckets and Windows shares
        shutil.copyfile(source, target)
