"""Both engines give the same bits for any job, alone or merged, in any order of blocks and warps."""

import collections
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import boxsieve
from boxsieve.core.job import Placement
from boxsieve.cuda.compiler import KERNELS
from boxsieve.cuda.idle_device import IDLE_DEVICE, idle_array
from boxsieve.cuda.schedule import KERNEL_NAMES
from boxsieve.ops.operator import run_together
from tests.cuda.comparison import assert_matches_cpu, assert_same_bits
from tests.cuda.random_jobs import RandomJob
from tests.emulator.build import sanitizer_environment
from tests.ops.cases import FORMS, OPERATOR_NAMES, random_call

NOT_FOR_SEARCHES = {"copy_strided", "gather_pieces", "decode_every_box", "normalize_canvas", "mask_edges"}


@pytest.mark.parametrize("seed", range(400))
def test_a_random_job_matches_the_cpu(cuda, emulated, seed):
    job, emulated.seed = RandomJob(seed), seed
    assert_matches_cpu(cuda, job.function, job.arrays)


def test_the_random_jobs_often_reach_every_route():
    launched = collections.Counter()
    for seed in range(400):
        job = RandomJob(seed)
        run_together([job.operator.prepare({"arrays": list(map(idle_array, job.arrays))})])
        launched.update(name for name, *_ in IDLE_DEVICE.launches)
    assert min(launched[name] for name in set(KERNEL_NAMES) - NOT_FOR_SEARCHES) >= 10


@pytest.mark.parametrize("count", [2, 3, 5, 14])
@pytest.mark.parametrize("seed", range(5))
def test_merged_jobs_match_the_cpu(cuda, emulated, seed, count):
    """Fourteen jobs are too many for the table to travel as a kernel argument."""
    drawn = (RandomJob((seed, count, index)) for index in itertools.count())
    mergeable = (job for job in drawn if job.placement is not Placement.TRIMMED and job.placeholder == (seed == 0))
    jobs = list(itertools.islice(mergeable, count))
    emulated.seed = seed

    def run(upload):
        return run_together([job.operator.prepare({"arrays": list(map(upload, job.arrays))}) for job in jobs])

    (expected, on_cpu), (results, on_device) = run(lambda array: array), run(cuda.upload)

    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(tuple(map(cuda.download, result)), wanted)
    assert (on_device.total(), on_device.candidates()) == (on_cpu.total(), on_cpu.candidates())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_every_operator_matches_the_cpu(cuda, emulated, name, form):
    for seed, rows in enumerate([None, None, None, None, 300, 1100]):
        emulated.seed = seed
        assert_matches_cpu(cuda, getattr(FORMS[form], name), **random_call(name, seed, rows))


def test_no_kernel_trips_the_sanitizers():
    """The tests above and those of untrusted values again, with AddressSanitizer and UndefinedBehaviorSanitizer."""
    here = Path(__file__)
    boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5)  # compiles the CPU engine here, where that is quick
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-xqs", "-k", "emulated", here, here.with_name("test_untrusted_values.py")],
        env=os.environ | sanitizer_environment(KERNELS),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
