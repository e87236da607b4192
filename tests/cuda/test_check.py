"""`boxsieve check`, with the emulator as the GPU."""

import pytest

from boxsieve.cli import check
from boxsieve.cli.main import main
from boxsieve.cuda.schedule import KERNEL_NAMES
from tests import emulator


@pytest.fixture
def emulated_gpu(monkeypatch, emulated):
    monkeypatch.setattr(check, "find_gpus", lambda: ["an emulator"])
    with emulator.install():
        yield emulated


def test_compares_every_kernel_with_the_cpu(emulated_gpu, capsys):
    assert main(["check"]) == 0
    assert "GPU 0: an emulator\n  proposals: same as the CPU" in capsys.readouterr().out
    assert {launch.kernel for launch in emulated_gpu.launches} == set(KERNEL_NAMES)


def test_a_gpu_that_differs_fails_the_check(emulated_gpu, monkeypatch, capsys):
    launch = emulated_gpu.launch

    def without_suppression(launches, *held):
        launch([each for each in launches if not each[0].startswith("wide_link")], *held)

    monkeypatch.setattr(emulated_gpu, "launch", without_suppression)
    assert main(["check"]) == 1
    output = capsys.readouterr()
    assert "crowd: DIFFERS from the CPU" in output.out
    assert "box head: same as the CPU" in output.out
    assert "differ from the CPU's" in output.err


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-gpu"], 1)])
def test_without_a_gpu_it_gives_the_cause(monkeypatch, capsys, flags, status):
    def no_driver():
        raise RuntimeError("the driver is missing")

    monkeypatch.setattr(check, "find_gpus", no_driver)
    assert main(["check", *flags]) == status
    output = capsys.readouterr()
    assert "numpy " in output.out
    assert "Plans are built and run by TensorRT" in output.out
    assert "the driver is missing" in output.out + output.err
