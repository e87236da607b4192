"""Triton gets large stacks, as far as the limits of whoever starts it allow."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving.live import PATIENCE

MIB, NO_LIMIT = 1 << 20, resource.RLIM_INFINITY
# In Triton's place, a shell prints the limit in KiB.
PROGRAM = """
import os, pathlib, resource, sys
from boxsieve.launcher.triton_process import TritonCommand, TritonProcess
for name, limits in {limits}.items():
    resource.setrlimit(getattr(resource, name), limits)
log = pathlib.Path(sys.argv[1])
triton = TritonProcess(TritonCommand(["/bin/sh", "-c", "ulimit -s"], os.environ, None, "unused", log, False))
sys.exit(triton.wait())
"""
USUAL = {"RLIMIT_STACK": (8 * MIB, NO_LIMIT)}


@pytest.mark.parametrize(
    ("limits", "mib"),
    [
        (USUAL, 192),
        ({"RLIMIT_STACK": (NO_LIMIT, NO_LIMIT)}, 192),  # with which a thread would get 2 MiB
        ({"RLIMIT_STACK": (256 * MIB, NO_LIMIT)}, 256),
        ({"RLIMIT_STACK": (8 * MIB, 64 * MIB)}, 64),
        (USUAL | {"RLIMIT_AS": (8192 * MIB, NO_LIMIT)}, 8),
        (USUAL | {"RLIMIT_DATA": (8192 * MIB, NO_LIMIT)}, 8),
    ],
)
def test_the_stack_grows_within_a_hard_limit_and_not_where_memory_is_rationed(limits, mib, tmp_path):
    own = [resource.getrlimit(each)[1] for each in (resource.RLIMIT_STACK, resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if set(own) != {NO_LIMIT} or Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this process has limits of its own")
    log = tmp_path / "log"

    subprocess.run([sys.executable, "-c", PROGRAM.format(limits=limits), log], check=True, timeout=PATIENCE)

    assert int(log.read_text()) == mib * 1024
