"""The emulator can fail: it catches the faults that it stands guard against."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.emulator.build import sanitizer_environment
from tests.emulator.device import EmulatedDevice, EmulatorError

FAULTY = Path(__file__).with_name("faulty")
SEEDS = range(8)


def run(kernel, seed=1, *, with_barrier=True, shift=0, grid=(1, 1), threads=64, extra=b""):
    device, values = EmulatedDevice(kernels=FAULTY), np.arange(1, 65, dtype=np.int32)
    device.seed = seed
    device.launch([(kernel, *grid, threads, struct.pack("qii", values.ctypes.data, with_barrier, shift) + extra)])
    return values.tolist()


@pytest.mark.parametrize(("kernel", "expected"), [("reverse", list(range(64, 0, -1))), ("broadcast", [1] * 64)])
def test_a_missing_barrier_changes_the_result(kernel, expected):
    assert all(run(kernel, seed) == expected for seed in SEEDS)
    assert any(run(kernel, seed, with_barrier=False) != expected for seed in SEEDS)


def test_index_order_alone_would_miss_a_barrier():
    assert run("broadcast", 0, with_barrier=False) == [1] * 64


def test_blocks_run_in_an_order_that_depends_on_the_seed():
    assert len({run("last_block_wins", seed, grid=(50, 1))[0] for seed in SEEDS}) > 2


def test_shared_and_fresh_memory_hold_poison():
    assert run("reverse", with_barrier=False).count(np.frombuffer(b"\xa5" * 4, np.int32)[0]) >= 32
    assert EmulatedDevice().allocate(3)[0].tolist() == [0xA5] * 3


@pytest.mark.parametrize(
    ("kernel", "launch", "message"),
    [
        ("skip_barrier", {}, "warps of a block wait at different places"),
        ("skip_ballot", {}, "lanes of a warp wait at different places"),
        ("too_much_shared", {}, "too much shared memory"),
        ("too_many_parameters", {"extra": bytes(32768 - 16)}, "parameter space"),
        ("reverse", {"extra": bytes(8)}, "wrong size"),
        ("reverse", {"threads": 1056}, "block is out of range"),
        ("reverse", {"threads": 96}, "launch bounds"),
        ("reverse", {"grid": (0, 1)}, "grid is out of range"),
        ("reverse", {"grid": (1, 65536)}, "grid is out of range"),
        ("absent", {}, "no such kernel"),
    ],
)
def test_refuses_what_a_gpu_would_not_run(kernel, launch, message):
    with pytest.raises(EmulatorError, match=message):
        run(kernel, **launch)


@pytest.mark.parametrize(("shift", "caught"), [(0, False), (1, True), (-1, True)], ids=["none", "global", "shared"])
def test_the_sanitized_build_catches_a_write_one_past_the_end(shift, caught):
    script = f"from tests.cuda.test_emulator import run; run('reverse', shift={shift})"
    environment = os.environ | sanitizer_environment(FAULTY)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=FAULTY.parents[2], env=environment, capture_output=True, text=True
    )
    assert (done.returncode != 0) == caught, done.stderr
    assert ("heap-buffer-overflow" in done.stderr and "WRITE of size 4" in done.stderr) == caught
