"""How `boxsieve demo` and its script choose between the GPU and the CPU."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from boxsieve.cli import demo
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server
from boxsieve.tensorrt.driver import has_gpu
from tests.detectors import stand_in_driver
from tests.detectors.repositories import ROOT, export, run
from tests.detectors.samples import photo
from tests.detectors.tiny_detectors import TinyHead, save, yolo_rows

without_gpu = pytest.mark.skipif(has_gpu(), reason="relies on TensorRT finding no GPU")


@pytest.fixture
def run_demo(yolo_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    photo("coffee").save("a.png")

    def run_demo(*words, status=0):
        capsys.readouterr()
        assert run("demo", "a.png", "--detector", yolo_file, "--json", *words) == status
        output = capsys.readouterr()
        assert [bool(json.loads(line)["detections"]) for line in output.out.splitlines()] == [True] * (status == 0)
        return output.err

    return run_demo


@pytest.fixture
def card(monkeypatch):
    """The demo sees a card, which TensorRT's builder is not told of. Returns its description, in a list."""
    cards = ["a card"]
    monkeypatch.setattr(demo, "driver_cuda_version", lambda: (13, 0))
    monkeypatch.setattr(demo, "find_gpus", lambda: cards)
    return cards


@pytest.fixture(scope="module")
def cpu_server(yolo_file, tmp_path_factory):
    with Server([export(yolo_file, tmp_path_factory.mktemp("cpu") / "models")]) as server:
        yield server


@pytest.fixture
def servers(cpu_server, monkeypatch):
    """Every repository is answered for by one running server. Records what was asked for."""
    server_class = mock.MagicMock()
    server_class.return_value.__enter__.return_value = cpu_server
    server_class.return_value.__exit__.return_value = None
    monkeypatch.setattr(demo, "Server", server_class)
    return server_class


@pytest.mark.parametrize(
    ("driver", "missing", "cause"),
    [
        ({"version": None}, ["tensorrt", "tensorrt_rtx"], "no NVIDIA driver is installed"),
        ({"status": 100}, [], "the NVIDIA driver sees no GPU"),
        ({"status": 804}, [], "does not start (CUDA error 804)"),
        ({"version": 11080}, [], "too old: it runs CUDA 11.8"),
        ({"version": 12040}, [], "too old: it runs CUDA 12.4, and this CuPy needs 13"),
        ({}, ["tensorrt", "tensorrt_rtx", "cupy"], "pip install '.[tensorrt]'"),
        ({}, ["cupy"], "cupy is not installed"),
    ],
)
def test_without_a_usable_gpu_it_says_why(driver, missing, cause, run_demo, servers, monkeypatch, tmp_path):
    stand_in_driver.install(monkeypatch, tmp_path, **driver)
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)

    chosen, forced = run_demo(), run_demo("--target", "tensorrt", status=1)

    assert chosen.startswith("Running on the CPU, since the GPU cannot be used: ")
    assert cause in chosen.splitlines()[0]
    assert "Detecting with yolo on the CPU, with ONNX Runtime" in chosen
    assert cause in forced


def test_plans_are_built_once_for_each_card_and_tensorrt(run_demo, card, servers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,3")
    first, again = run_demo(), run_demo()
    card[0] = "another card"
    on_another_card = run_demo()
    monkeypatch.setattr(demo.import_tensorrt(), "__version__", "99.0")
    after_an_upgrade = run_demo()

    assert "Detecting with yolo on the GPU (a card), with TensorRT" in first
    assert ["Building" in each for each in (first, again, on_another_card, after_an_upgrade)] == [1, 0, 1, 1]
    (repository,), environment = servers.call_args.args[0], servers.call_args.kwargs["environment"]
    assert (repository / "yolo_network/1/model.plan").is_file()
    assert environment == {"CUDA_VISIBLE_DEVICES": "0"}
    assert servers.return_value.__exit__.call_count == 4


def test_a_fused_export_is_kept_apart_and_both_its_models_get_the_plan(run_demo, card, servers):
    run_demo()

    assert "yolo on the GPU" in run_demo("--fuse")

    (repository,) = servers.call_args.args[0]
    plans = sorted(str(path.parent.relative_to(repository)) for path in repository.rglob("model.plan"))
    assert plans == ["yolo/1/network", "yolo_tensor/1/network"]


def test_it_takes_the_flag_that_exports_refusal_names(run_demo, servers, tmp_path):
    (tmp_path / "own").mkdir()
    silent = save(
        TinyHead(yolo_rows), tmp_path / "own" / "yolo.onnx", metadata={"names": {0: "ant", 1: "bee", 2: "cow"}}
    )

    assert "--preprocess" in run_demo("--detector", silent, "--target", "cpu", status=1)
    run_demo("--detector", silent, "--target", "cpu", "--preprocess", "yolo")


def test_the_cpu_can_be_asked_for(run_demo, card, servers):
    run_demo()

    assert "GPU" not in run_demo("--target", "cpu")
    assert not list(servers.call_args.args[0][0].rglob("model.plan"))


def test_a_failed_build_leaves_the_cpu_and_is_tried_again(run_demo, card, servers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(demo, "build_plans", mock.Mock(side_effect=BoxsieveError("out of memory")))
        failed = run_demo()
    later = run_demo()

    assert "cannot be used: out of memory" in failed
    assert "yolo on the CPU" in failed
    assert "yolo on the GPU" in later
    assert "Exporting" not in later


def test_a_gpu_that_loads_but_cannot_answer_is_stopped(run_demo, card, servers, monkeypatch):
    monkeypatch.setattr(demo, "_try_a_photo", mock.Mock(side_effect=ValueError("illegal address")))

    assert "cannot be used: illegal address" in run_demo()

    uses = [name for name, *_ in servers.return_value.mock_calls]
    assert uses == ["__enter__", "__exit__"] * 2


@without_gpu
@pytest.mark.parametrize("form", [[], ["--fuse"]])
def test_plans_that_triton_cannot_load_leave_the_cpu(form, run_demo, card):
    printed = run_demo(*form)

    assert "the GPU cannot be used: Triton did not start" in printed
    assert "yolo on the CPU" in printed


def test_a_bad_flag_is_not_blamed_on_the_gpu(run_demo, card):
    printed = run_demo("--size", 32, status=1)

    assert "--size differs" in printed
    assert "GPU" not in printed


@pytest.fixture
def run_script(tmp_path):
    """Runs a copy of the script, in which pip, nvidia-smi and boxsieve only say how they were called."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    def program(path, body):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / path).chmod(0o755)

    program(".venv/bin/pip", "exit 1")
    program(".venv/bin/python", 'echo "pip: $5"; case $5 in *tensorrt*) exit "${PIP_STATUS:-0}";; esac')
    program(".venv/bin/boxsieve", 'echo "$@"')
    (tmp_path / "tools").mkdir()
    for tool in ("bash", "cmp", "cp", "dirname"):  # and so no real nvidia-smi
        (tmp_path / "tools" / tool).symlink_to(shutil.which(tool, path=os.defpath))

    def run_script(gpus, *words, **environment):
        if gpus is not None:
            program("tools/nvidia-smi", 'echo "$GPUS"; exit "${SMI_STATUS:-0}"')
        environment |= {"PATH": str(tmp_path / "tools"), "GPUS": gpus or ""}
        result = subprocess.run([tmp_path / "scripts/demo.sh", *words], env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stdout.split()) == (0, ["demo", *words]), result.stderr
        return [line[5:] for line in result.stderr.splitlines() if line.startswith("pip: ")], result.stderr

    return run_script


H100 = "580.65.06, 9.0, NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("gpus", "extra"),
    [
        (H100, "tensorrt"),
        (f"{H100}\n580.65.06, 8.9, NVIDIA GeForce RTX 4090", "tensorrt"),
        ("595.1, 12.0, NVIDIA GeForce RTX 5090", "tensorrt-rtx"),
        ("580.65.06, 8.9, NVIDIA L4", "tensorrt"),
        ("580.65.06, 7.5, NVIDIA GeForce RTX 2080 Ti", "tensorrt"),
        ("550.54.15, 8.6, NVIDIA GeForce RTX 3090", "tensorrt-cuda12"),
        ("580.65.06, [N/A], NVIDIA Graphics Device", "tensorrt"),
    ],
)
def test_the_script_installs_the_first_cards_extra_once(gpus, extra, run_script):
    assert run_script(gpus, "--json")[0] == [".[demo]", f".[demo,{extra}]"]
    assert run_script(gpus)[0] == []
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("gpus", "words", "status", "said"),
    [
        (None, [], "0", ""),
        (H100, ["--target", "cpu"], "0", ""),
        (H100, ["--target=cpu", "a.jpg"], "0", ""),
        (H100, ["--help"], "0", ""),
        ("525.60.13, 8.0, NVIDIA A100", [], "0", "needs driver 535 or later, and this is 525"),
        ("570.1, 7.0, Tesla V100", [], "0", "needs a Turing card or later, and this is a Tesla V100"),
        ("Driver/library version mismatch", [], "18", "nvidia-smi failed: Driver/library version mismatch"),
    ],
)
def test_the_script_installs_no_tensorrt_that_would_not_be_used(gpus, words, status, said, run_script):
    installs, printed = run_script(gpus, *words, SMI_STATUS=status)

    assert installs == [".[demo]"]
    assert said in printed
    assert ("Not installing" in printed) == bool(said)


def test_the_script_goes_on_after_a_failed_install_and_tries_again(run_script):
    assert "Installing boxsieve[tensorrt] failed" in run_script(H100, PIP_STATUS="1")[1]
    assert run_script(H100)[0] == [".[demo,tensorrt]"]
