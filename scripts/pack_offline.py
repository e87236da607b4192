"""Pack what a GPU machine without a network may lack, for scripts/gpu_report.sh to unpack there.

Run this where pip reaches an index. The archives are for Linux on x86-64, with glibc 2.35 or newer.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from offline_environment import ARCHIVES, archive_name

# Each list is whole, but for NumPy: pip's own choice of dependencies would bring much that is never imported.
GROUPS = {
    "triton": (
        *("nvidia-pytriton==0.7.0", "nanoarrow>=0.6", "tqdm>=4.66"),
        *("tritonclient==2.75.0", "grpcio>=1.81.1", "protobuf>=6.33.5,<7", "ml-dtypes==0.5.4", "python-rapidjson"),
        *("packaging", "typing-extensions"),
    ),
    "photos": ("pillow>=11.3", "opencv-python-headless==4.11.0.86", "onnx>=1.17"),  # the last OpenCV for NumPy 1 and 2
    "numpy1": ("numpy==1.26.4", "scipy==1.14.1"),  # CuPy imports any SciPy that it finds, and new ones need NumPy 2
    "cupy13": ("cupy-cuda{cuda}x==13.6.0", "fastrlock", "cuda-pathfinder>=1.3"),  # the last CuPy for NumPy 1
    "pytest": ("pytest", "iniconfig", "packaging", "pluggy", "pygments"),
}
LARGEST_MIB = 48  # so that one archive and the checkout together stay under 64
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)))
_NEVER_USED = ("bin", "numpy/**/tests", "scipy/**/tests", "onnx/backend/test", "cv2/data/*.xml")


def pack(group: str, python: str, cuda: int, out: Path) -> Path:
    archive = out / archive_name(group, python)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        packages, new = Path(scratch, "packages"), Path(scratch, archive.name)
        _install([each.format(cuda=cuda) for each in GROUPS[group]], python, packages)
        _prune(packages, python)
        with tarfile.open(new, "w:xz") as tar:
            tar.add(packages, ".")
        if (size := new.stat().st_size / 2**20) > LARGEST_MIB:
            sys.exit(f"{archive.name} would be {size:.1f} MiB, over the limit of {LARGEST_MIB}: split its group")
        return new.replace(archive)


def _install(requirements: Sequence[str], python: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={each}" for each in _PLATFORMS), f"--target={folder}"]
    if subprocess.run([*command, *requirements], check=False).returncode:
        sys.exit(f"pip cannot fetch {' '.join(requirements)} for Python {python}: its message is above")


def _prune(packages: Path, python: str) -> None:
    """Triton's wheel has a stub for every Python, and a whole libpython for one of them."""
    unused = [path for pattern in _NEVER_USED for path in packages.glob(pattern)]
    unused += [stub for stub in packages.glob("pytriton/tritonserver/python_backend_stubs/*") if stub.name != python]
    libraries = packages.glob("nvidia_pytriton.libs/libpython3-*")
    unused += [each for each in libraries if f".{python.removeprefix('3.')}.so" not in each.name]
    for path in unused:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all")
    add("--python", default=sysconfig.get_python_version(), help="that machine's version (default: %(default)s)")
    add("--cuda", type=int, choices=(12, 13), default=13, help="for the group cupy13 (default: %(default)s)")
    add("--out", type=Path, default=ARCHIVES, metavar="DIR", help="default: build/offline")
    arguments = parser.parse_args(words)
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"--python: expected a version such as 3.12, got {arguments.python!r}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for group in arguments.groups:
        archive = pack(group, arguments.python, arguments.cuda, arguments.out)
        print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
