"""scripts/gpu_report.sh and scripts/pack_offline.py, with small commands as the parts and a small wheel as Triton."""

import argparse
import importlib
import math
import os
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest

from boxsieve.cli import bench
from boxsieve.tensorrt.driver import has_gpu

ROOT = Path(__file__).parents[2]
PYTHON = sysconfig.get_python_version()


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.fixture
def part(script):
    def part(name, code="print('done')", modules=("json",), seconds=60, program="python"):
        return script("gpu_parts").Part(name, name.title(), seconds, (program, "-c", code), modules, "^done")

    return part


@pytest.fixture
def run(script, part, tmp_path):
    """Return the status, and the summary's verdicts by name."""

    def run(*parts, gate=None, budget=math.inf):
        module = script("gpu_report")
        report = module.Report(tmp_path / "report.md", Path(sys.executable).parent, time.monotonic() + budget)
        status = module.run_parts(report, gate or part("gate"), parts)
        summary = (tmp_path / "report.md").read_text().partition("## Summary")[2].splitlines()
        return status, dict(line[3:].split("` ", 1) for line in summary if line.startswith("- `"))

    return run


def test_a_pass_names_skipped_tests_and_missed_targets(run, part, tmp_path):
    status, verdicts = run(part("a", "print('done, 2 skipped | MISSED |')"))
    assert status == 0
    assert verdicts["a"].endswith("s, 2 skipped, 1 of its targets MISSED")
    assert "\ndone, 2 skipped" in (tmp_path / "report.md").read_text()


def test_what_is_missing_is_named_and_is_no_pass(run, part):
    modules = ("json", "absent", "json.absent", "absent or json", "absent or gone", "numpy<1", "numpy<9")
    status, verdicts = run(part("a", modules=modules, program="no-program"), part("b"))
    assert status == 3
    assert verdicts["a"] == "SKIPPED: this machine lacks absent, json.absent, absent or gone, numpy<1, no-program"
    assert verdicts["b"].startswith("passed")


@pytest.mark.parametrize(
    ("code", "seconds", "cause"),
    [
        ("print('done'); exit(4)", 60, "status 4"),
        ("print('9 skipped')", 60, "it ended without doing its work"),
        ("import time; print('done'); time.sleep(600)", 1, "stopped after 1 s"),
    ],
)
def test_a_failure_does_not_stop_the_later_parts(run, part, code, seconds, cause):
    status, verdicts = run(part("a", code, seconds=seconds), part("b"))
    assert (status, verdicts["a"]) == (1, f"FAILED: {cause}")
    assert verdicts["b"].startswith("passed")


def test_the_budget_cuts_one_part_short_and_skips_the_next(run, part, script, monkeypatch):
    monkeypatch.setattr(script("gpu_report"), "_GRACE_SECONDS", 1)
    monkeypatch.setattr(script("gpu_report"), "_LEAST_SHARE", 0)
    _, verdicts = run(part("a", "import time; time.sleep(600)", seconds=600), part("b"), budget=6)
    assert verdicts["a"].startswith("FAILED: stopped after")
    assert verdicts["b"] == "SKIPPED: the budget is spent"


def test_without_a_gpu_nothing_passes(run, part):
    status, verdicts = run(part("a"), gate=part("gate", modules=("absent",)))
    assert (status, verdicts["a"]) == (1, "SKIPPED: no usable GPU")


def test_every_part_names_real_files_and_flags(script):
    parser = argparse.ArgumentParser()
    bench.configure(parser)
    for part in script("gpu_parts").parts(Path("out")):
        assert all((ROOT / word).exists() for word in part.command if word.startswith("tests/"))
        if part.command[:2] == ("boxsieve", "bench"):
            assert parser.parse_args(part.command[2:]).device == "cuda"


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_the_script_fails_here_and_says_why(tmp_path):
    command = [ROOT / "scripts" / "gpu_report.sh", "results", "--parts", "check", "--work", "work", "--archives", "."]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=False)
    report = (tmp_path / "results" / "report.md").read_text()
    assert process.returncode == 1
    assert "NVIDIA driver" in report
    assert "0 of the 1 chosen parts passed" in report


@pytest.fixture
def pack(script, monkeypatch, tmp_path):
    """Pack a wheel with these files as the group `triton`."""

    def pack(files, python=PYTHON):
        with zipfile.ZipFile(tmp_path / "small-1-py3-none-any.whl", "w") as wheel:
            information = {"METADATA": "Metadata-Version: 2.1\nName: small\nVersion: 1", "RECORD": ""}
            information["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
            for name, text in (files | {f"small-1.dist-info/{x}": text for x, text in information.items()}).items():
                wheel.writestr(name, text)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setitem(script("pack_offline").GROUPS, "triton", (wheel.filename,))
        script("pack_offline").main(["--groups", "triton", "--python", python, "--out", str(tmp_path / "archives")])
        return tmp_path / "archives" / f"triton-python{python}.tar.xz"

    return pack


def test_packed_packages_come_first_need_no_pythonpath_and_stay(script, pack, tmp_path):
    stubs = {f"pytriton/tritonserver/python_backend_stubs/{each}/stub": "" for each in (PYTHON, "3.8")}
    archive = pack({"tqdm.py": "packed = True", **stubs})
    archive.with_name("photos-python3.8.tar.xz").touch()
    make_environment = script("offline_environment").make_environment

    _, notes = make_environment(tmp_path / "work", archive.parent)
    archive.unlink()
    tools, _ = make_environment(tmp_path / "work", archive.parent)

    assert f"photos-python3.8.tar.xz is left out: this is Python {PYTHON}" in notes
    assert [each.parent.name for each in (tmp_path / "work").rglob("stub")] == [PYTHON]
    code = "import tqdm, pytest, boxsieve, os; print(tqdm.packed, os.path.realpath(boxsieve.__path__[0]))"
    found = subprocess.check_output([tools / "python3", "-I", "-c", code], text=True)
    assert found == f"True {ROOT.resolve() / 'backend' / 'boxsieve'}\n"
    assert subprocess.check_output([tools / "boxsieve", "--version"], text=True).startswith("boxsieve ")


def test_the_machines_own_nvrtc_is_found(script, tmp_path):
    tools, _ = script("offline_environment").make_environment(tmp_path / "work", tmp_path)
    code = "from cuda.pathfinder import load_nvidia_dynamic_lib as load; print(load('nvrtc').found_via)"
    assert subprocess.check_output([tools / "python", "-c", code], text=True) == "site-packages\n"


def test_an_archive_that_is_too_large_or_cut_short_is_refused(script, pack, tmp_path, monkeypatch):
    archive = pack({"small.py": os.urandom(50_000).hex()})
    archive.write_bytes(archive.read_bytes()[:30_000])
    with pytest.raises(SystemExit, match=f"cannot unpack .*{archive.name}"):
        script("offline_environment").make_environment(tmp_path / "work", archive.parent)

    monkeypatch.setattr(script("pack_offline"), "LARGEST_MIB", 0.01)
    with pytest.raises(SystemExit, match="over the limit"):
        pack({"small.py": os.urandom(50_000).hex()})
