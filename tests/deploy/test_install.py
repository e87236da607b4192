"""The wheel, away from the checkout, also on Python 3.12 with NumPy 1 and 2."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import boxsieve
from tests.deploy import tools
from tests.deploy.tools import ROOT
from tests.detectors.samples import photo
from tests.detectors.tiny_detectors import save_constant_graph, yolo_values
from tests.serving.live import Client
from tests.serving.traffic import separate_boxes


def files_under(folder):
    found = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(ROOT / folder)) for path in found}


def away_from_the_checkout(folder):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTHON") and "CACHE_DIR" not in name
    }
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


def install(wheel, python, home):
    """Return a new environment's `bin`. It borrows that Python's packages, but not an editable boxsieve."""
    subprocess.run([python, "-m", "venv", "--without-pip", home], check=True)
    pip = [python, "-m", "pip", "--python", home / "bin/python", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-compile", "--no-deps", "--no-index", wheel], check=True)
    [packages] = home.glob("lib/python*/site-packages")
    borrowed = subprocess.check_output([python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"])
    (packages / "borrowed.pth").write_bytes(borrowed)  # .pth files in there are not followed
    return home / "bin"


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """On this Python. It gets the checkout's compiled code, which spares it a compile."""
    programs = install(wheel, sys.executable, tmp_path_factory.mktemp("environment"))
    [package] = programs.parent.glob("lib/python*/site-packages/boxsieve")
    (package / "__pycache__").mkdir()
    for compiled in (ROOT / "backend/boxsieve/__pycache__").glob("*.compiled"):
        shutil.copy(compiled, package / "__pycache__")
    return programs


@contextlib.contextmanager
def serving(programs, *arguments, cwd, stderr=None):
    """Yield the gRPC address of `boxsieve serve`."""
    command = [programs / "boxsieve", "serve", "--http-port=0", "--grpc-port=0", "--metrics-port=0", *arguments]
    environment = away_from_the_checkout(cwd)
    with subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
    ) as server:
        try:
            yield re.match(r"ready: gRPC (\S+),", server.stdout.readline())[1]
        finally:
            server.terminate()
    assert server.returncode == 0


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
    one_model = "--triton-args=--model-control-mode=explicit --load-model=efficient_nms"
    with serving(installed, one_model, cwd=tmp_path) as url, Client(url) as client:
        answer = client.ask("efficient_nms", separate_boxes([0.25, 0.01, 0.75]))

    assert answer["detection_indices"][0, :3].tolist() == [2, 0, -1]
    # Only a model imports this module, so its bytecode shows which boxsieve the model's process ran.
    assert list(installed.parent.glob("lib/*/site-packages/boxsieve/backend/__pycache__/instance.*"))


def test_the_demo_runs_from_an_install_outside_the_checkout(installed, tmp_path):
    head = {"output0": yolo_values(1, 5, 50, axis=1) * 1.8}
    save_constant_graph(tmp_path / "tiny.onnx", head, metadata={"names": ["ant"]})
    command = [installed / "boxsieve", "demo", "--detector", "tiny.onnx"]

    printed = subprocess.check_output(command, cwd=tmp_path, env=away_from_the_checkout(tmp_path), text=True)

    assert printed.count("  ant  0.90") == len(list(tmp_path.glob("out/demo/*.jpg"))) == 3


@pytest.fixture(scope="module")
def on_3_12(wheel, tmp_path_factory):
    """By NumPy's major version, the `bin` of an install on Python 3.12. Each starts with an empty compile cache."""
    return {numpy: install(wheel, tools.python_3_12(numpy), tmp_path_factory.mktemp("python312")) for numpy in (1, 2)}


def run(program, *arguments, cwd):
    """Return what it prints. Nothing that it imports from boxsieve may be deprecated."""
    environment = away_from_the_checkout(cwd) | {"PYTHONWARNINGS": "error::DeprecationWarning"}
    return subprocess.check_output([program, *arguments], cwd=cwd, env=environment, text=True)


def export_segmenter(programs, folder):
    """On its 32 x 32 canvas it sees an ant, a weaker duplicate and a bee. Masks fill the canvas's left half."""
    rows = [
        [12, 8, 16, 8, 0.9, 0, 1],
        [13, 8, 16, 8, 0.8, 0, 1],
        [8, 24, 8, 8, 0, 0.75, 1],
        *[[1, 1, 2, 2, 0, 0, 1]] * 9,
    ]
    outputs = {"output0": np.transpose(rows)[None], "output1": np.tile(np.repeat([1, -1], 4), (1, 1, 8, 1))}
    save_constant_graph(folder / "insects.onnx", outputs, metadata={"names": {0: "ant", 1: "bee"}, "task": "segment"})
    run(programs / "boxsieve", "export", "insects.onnx", "--out", "models", cwd=folder)
    files = [path for path in (folder / "models").rglob("*") if path.is_file()]
    return {path.relative_to(folder): re.sub(rb'"exported": "[^"]*"', b"", path.read_bytes()) for path in files}


@pytest.fixture(scope="module")
def served(on_3_12, tmp_path_factory):
    """What NumPy 2 exported, served under NumPy 1, which the embedded Triton needs."""
    folder = tmp_path_factory.mktemp("served")
    files = export_segmenter(on_3_12[2], folder)
    with (folder / "log").open("w") as log, serving(on_3_12[1], "models", cwd=folder, stderr=log) as url:
        yield SimpleNamespace(url=url, files=files, log=folder / "log")


def test_tritons_processes_compile_the_engine_once_between_them(served):
    assert sum(path.name == "config.pbtxt" for path in served.files) > 4
    assert served.log.read_text().count("compiling its CPU engine") == 1


def test_export_writes_the_same_files_under_both_numpys(on_3_12, served, tmp_path):
    assert export_segmenter(on_3_12[1], tmp_path) == served.files


@pytest.mark.parametrize("numpy", [1, 2])
def test_detect_and_the_client_find_the_objects_on_python_3_12(on_3_12, served, tmp_path, numpy):
    photo("coffee", 320, 320).save(tmp_path / "cup.jpg")
    command = ["detect", "cup.jpg", "--model", "insects", "--url", served.url, "--json", "--draw", "drawn"]
    program = f"""
from boxsieve.client import Client
with Client({served.url!r}) as client:
    print(*client.detect("insects", "cup.jpg").masks.sum((1, 2)))
"""

    found = json.loads(run(on_3_12[numpy] / "boxsieve", *command, cwd=tmp_path))["detections"]

    assert [(each["label"], each["box"]) for each in found] == [
        ("ant", [40, 40, 200, 120]),
        ("bee", [40, 200, 120, 280]),
    ]
    assert len(list(tmp_path.glob("drawn/*.jpg"))) == 1
    assert run(on_3_12[numpy] / "python", "-c", program, cwd=tmp_path).split() == [str(120 * 80), str(80 * 80)]


@pytest.mark.parametrize(("numpy", "bound"), [(1, "oldest"), (2, "newest")])
def test_the_golden_cases_pass_on_python_3_12_at_both_ends_of_numbas_range(on_3_12, tmp_path, numpy, bound):
    python = on_3_12[numpy] / "python"
    oldest, beyond = map(int, re.search(r'"numba>=0\.(\d+),<0\.(\d+)"', (ROOT / "pyproject.toml").read_text()).groups())
    program = "import sys, numpy, numba; print(sys.version_info.minor, numpy.__version__[0], numba.version_info.minor)"

    versions = run(python, "-c", program, cwd=tmp_path).split()

    assert list(map(int, versions)) == [12, numpy, oldest if bound == "oldest" else beyond - 1]
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/ops/test_golden.py", cwd=tmp_path)
