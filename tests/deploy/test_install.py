"""The wheel, away from the checkout, and the library on NumPy 2."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import boxsieve
from tests.deploy import tools
from tests.deploy.tools import ROOT
from tests.detectors.tiny_detectors import save_constant_graph, yolo_values
from tests.serving.live import Client
from tests.serving.traffic import separate_boxes


def files_under(folder):
    found = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(ROOT / folder)) for path in found}


def away_from_the_checkout(folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return environment | {"XDG_CACHE_HOME": str(folder / "cache")}


def copy_sources(source):
    """Only those files that `.dockerignore` lets into an image."""
    source.mkdir(exist_ok=True)
    for name in re.findall(r"^!([^/\n]+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, source)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist."""
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("dist")
    copy_sources(source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", out, source], check=True)
    [built] = out.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A new environment's `bin`. It borrows this one's packages, but not its editable boxsieve."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-compile", "--no-deps", "--no-index", wheel], check=True)
    [packages] = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # .pth files in there are not followed
    return home / "bin"


def test_the_wheel_holds_the_package_and_what_triton_loads(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())

    assert {name.removeprefix("boxsieve/") for name in names if ".dist-info/" not in name} == {
        *files_under("backend/boxsieve"),
        "shipped/backend/model.py",
        *(f"shipped/model_repository/{name}" for name in files_under("model_repository")),
    }
    assert {"boxsieve/py.typed", f"boxsieve-{boxsieve.__version__}.dist-info/licenses/LICENSE"} <= names


def test_a_git_url_gives_the_same_package(wheel, tmp_path):
    source = tmp_path / "source"
    copy_sources(source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Sources"]):
        subprocess.run([*git, *words], check=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

    subprocess.run([*pip, "--wheel-dir", tmp_path, f"boxsieve @ git+file://localhost{source}"], check=True)

    ours, theirs = (
        {each.filename: each.CRC for each in zipfile.ZipFile(x).infolist()} for x in (wheel, tmp_path / wheel.name)
    )
    assert ours == theirs


def test_serve_answers_from_an_install_outside_the_checkout(installed, tmp_path):
    environment = away_from_the_checkout(tmp_path)
    command = [installed / "boxsieve", "serve", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    command.append("--triton-args=--model-control-mode=explicit --load-model=efficient_nms")
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            with Client(re.match(r"ready: gRPC (\S+),", process.stdout.readline())[1]) as client:
                answer = client.ask("efficient_nms", separate_boxes([0.25, 0.01, 0.75]))
        finally:
            process.terminate()

    assert (answer["detection_indices"][0, :3].tolist(), process.returncode) == ([2, 0, -1], 0)
    # Only a model imports this module, so its bytecode shows which boxsieve the model's process ran.
    assert list(installed.parent.glob("lib/*/site-packages/boxsieve/backend/__pycache__/instance.*"))


def test_the_demo_runs_from_an_install_outside_the_checkout(installed, tmp_path):
    head = {"output0": yolo_values(1, 5, 50, axis=1) * 1.8}
    save_constant_graph(tmp_path / "tiny.onnx", head, metadata={"names": ["ant"]})
    command = [installed / "boxsieve", "demo", "--detector", "tiny.onnx"]

    printed = subprocess.check_output(command, cwd=tmp_path, env=away_from_the_checkout(tmp_path), text=True)

    assert printed.count("  ant  0.90") == len(list(tmp_path.glob("out/demo/*.jpg"))) == 3


def test_the_golden_cases_pass_on_numpy_2_with_only_the_required_packages():
    python = tools.numpy_2_python()
    # Numba's cache does not tell NumPy versions apart, and compiling is part of the test.
    cache = Path(python).parents[1] / "numba-cache"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "backend"), "NUMBA_CACHE_DIR": str(cache)}

    assert int(subprocess.check_output([python, "-c", "import numpy; print(numpy.__version__)"]).split(b".")[0]) >= 2
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/ops/test_golden.py"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
