"""A Python environment made without pip: this checkout, then unpacked archives, then the running Python's packages.

It is a virtual environment because Triton's model processes ignore PYTHONPATH, and follow the first python3 on PATH.
"""

import hashlib
import lzma
import shutil
import site
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ARCHIVES = ROOT / "build" / "offline"
_COMMAND = """#!/bin/sh
exec "$(dirname -- "$0")/python" -c 'import sys; from boxsieve.cli.main import main; sys.exit(main())' "$@"
"""


def archive_name(group: str, python: str) -> str:
    return f"{group}-python{python}.tar.xz"


def make_environment(folder: Path, archives: Path) -> tuple[Path, list[str]]:
    """Return the new `bin` folder, and notes on the archives. What an earlier call unpacked into `folder` stays."""
    version = sysconfig.get_python_version()
    folder = folder / f"python{version}"
    environment, unpacked, notes = folder / "environment", folder / "unpacked", []
    unpacked.mkdir(parents=True, exist_ok=True)
    for archive in sorted(archives.glob(archive_name("*", "*"))):
        group = archive.name.rpartition("-python")[0]
        if archive.name == archive_name(group, version):
            _unpack(archive, unpacked / group)
        else:
            notes.append(f"{archive.name} is left out: this is Python {version}")
    groups = sorted(stamp.parent for stamp in unpacked.glob("*/.unpacked"))
    notes += [f"The packed group {group.name} comes before this machine's own packages" for group in groups]

    venv.create(environment, clear=True, symlinks=True)
    packages = environment / "lib" / f"python{version}" / "site-packages"
    (packages / "boxsieve").symlink_to(ROOT / "backend" / "boxsieve")
    own = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    lines = [f"import site; site.addsitedir({str(each)!a})\n" for each in (*groups, *own)]
    (packages / "packages.pth").write_text("".join(lines))
    # CuPy finds NVRTC and CUDA's headers through `cuda.pathfinder`, which looks only in this folder.
    if libraries := next((path for each in own if (path := Path(each, "nvidia")).is_dir()), None):
        (packages / "nvidia").symlink_to(libraries)
    (environment / "bin" / "boxsieve").write_text(_COMMAND)
    (environment / "bin" / "boxsieve").chmod(0o755)
    return environment / "bin", notes


def _unpack(archive: Path, folder: Path) -> None:
    """The stamp comes last, so that an interrupted call is not taken for a finished one."""
    stamp, digest = folder / ".unpacked", hashlib.sha256(archive.read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        sys.exit(f"cannot unpack {archive}: {error}")
    stamp.write_text(digest)
