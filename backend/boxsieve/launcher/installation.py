"""Finding a tritonserver, and giving it a backend directory that holds boxsieve."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import BoxsieveError

# The files that Triton loads are inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
BACKEND_ENTRY = _ROOT / "backend" / "model.py"
OPERATOR_MODELS = _ROOT / "model_repository"

_RTLD_DI_ORIGIN = 6  # asks dlinfo for the folder that a library was loaded from


class Installation(NamedTuple):
    executable: Path
    environment: dict[str, str]


def set_up_triton(backends: Path) -> Installation:
    """Fill the new folder `backends`, for the tritonserver on PATH or else the embedded one."""
    _add_backend(backends / "boxsieve")
    environment = dict(os.environ)
    environment.setdefault("OPENBLAS_NUM_THREADS", str(usable_cores()))  # NumPy's own count ignores a quota
    # A model's process takes its packages from the first python3 on PATH.
    _prepend(environment, "PATH", Path(sys.executable).parent)
    if installed := shutil.which("tritonserver"):
        executable = Path(installed).resolve()
        _link_installed_backends(executable, backends)
    else:
        executable = _unpack_embedded(backends, environment)
    if not (backends / "tensorrt").exists():  # Triton then hands its `tensorrt_plan` models to boxsieve
        _add_backend(backends / "tensorrt")
    _link_cuda_driver(backends / ".driver", environment)
    return Installation(executable, environment)


def accepted_options(installation: Installation) -> set[str]:
    """Return the options that this tritonserver lists, such as "--http-port". It refuses to start with any other."""
    return set(re.findall(r"^ *(--[\w-]+)", _output_of(installation, "--help"), re.MULTILINE))


def version_of(installation: Installation) -> tuple[int, ...]:
    """Return such as (2, 51, 0), or () if it does not say.

    There is no option for it. But with no repository, Triton logs its settings and exits before it opens a port.
    """
    log = _output_of(installation, f"--model-repository={os.devnull}", "--pinned-memory-pool-byte-size=0")
    found = re.search(r"server_version +\| (\d+)\.(\d+)\.(\d+)", log)
    return tuple(map(int, found.groups())) if found else ()


def _output_of(installation: Installation, *arguments: str) -> str:
    command = [str(installation.executable), *arguments]
    ended = subprocess.run(
        command, env=installation.environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return (ended.stdout + ended.stderr).decode(errors="replace")


def _add_backend(folder: Path) -> None:
    folder.mkdir(parents=True)
    shutil.copy(BACKEND_ENTRY, folder)


def _link_cuda_driver(folder: Path, environment: dict[str, str]) -> None:
    """The Python backend opens `libcuda.so`, and crashes without it. Many containers get only `libcuda.so.1`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    origin = ctypes.create_string_buffer(os.pathconf("/", "PC_PATH_MAX"))
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(driver._handle), _RTLD_DI_ORIGIN, origin)
    folder.mkdir()
    (folder / "libcuda.so").symlink_to(Path(os.fsdecode(origin.value), "libcuda.so.1"))
    _prepend(environment, "LD_LIBRARY_PATH", folder)


def _link_installed_backends(executable: Path, backends: Path) -> None:
    own = executable.parents[1] / "backends"
    if not (own / "python").is_dir():
        raise BoxsieveError(f"{executable} has no Python backend: expected the folder {own / 'python'}")
    for backend in own.iterdir():
        if backend.name != "boxsieve":
            (backends / backend.name).symlink_to(backend)


def _unpack_embedded(backends: Path, environment: dict[str, str]) -> Path:
    package = importlib.util.find_spec("pytriton")  # importing it is slow, and only its files are needed
    if package is None or package.origin is None:
        raise BoxsieveError(
            "tritonserver is not on PATH: add boxsieve's 'server' extra, e.g. pip install '.[server]' in a clone"
        )
    root = Path(package.origin).parent / "tritonserver"
    version = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        supported = ", ".join(sorted(folder.name for folder in stub.parents[1].iterdir()))
        raise BoxsieveError(f"the embedded Triton runs on Python {supported}, and this is Python {version}")

    # Copies, not links: Triton looks for the stub beside the library's real path.
    shutil.copytree(root / "backends" / "python", backends / "python", ignore=shutil.ignore_patterns("__pycache__"))
    stub = Path(shutil.copy(stub, backends / "python"))
    stub.chmod(0o700)
    _prepend(environment, "LD_LIBRARY_PATH", root.parents[1] / "nvidia_pytriton.libs")
    _prepend(environment, "LD_LIBRARY_PATH", Path(sysconfig.get_config_var("LIBDIR")))

    # Triton waits for ever on a stub that cannot start. One that can, exits with 1 when given no arguments.
    trial = subprocess.run([stub], env=environment, capture_output=True, text=True, check=False)
    if trial.returncode != 1:
        raise BoxsieveError(f"Triton needs this Python's shared library, libpython{version}: {trial.stderr.strip()}")
    return root / "bin" / "tritonserver"


def _prepend(environment: dict[str, str], variable: str, folder: Path) -> None:
    environment[variable] = os.pathsep.join(filter(None, [str(folder), environment.get(variable)]))
