"""The CPU engine works on raw pointers: it stays inside its arrays, and its scratch memory is modest."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import boxsieve
from boxsieve.bench import workloads
from boxsieve.cpu.engine import CPU_ENGINE
from tests.ops.cases import OPERATOR_NAMES, disjoint_boxes, random_call


def _run_guarded(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tests.ops.guard_pages", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )


def test_no_access_falls_outside_an_input_an_output_or_the_workspace():
    process = _run_guarded()
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) > 25 * len(OPERATOR_NAMES)


def test_the_guard_pages_catch_a_read_past_the_end():
    assert _run_guarded("--overrun").returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def _scratch(function, *args, **kwargs):
    function(*args, **kwargs)
    return CPU_ENGINE.scratch_bytes


@pytest.mark.parametrize(
    ("workload", "name", "options"),
    [
        ("rpn", "generate_proposals", {"pre_nms_top_n": 0, "post_nms_top_n": 0}),
        ("roi_head", "box_with_nms_limit", {"score_thresh": 0.0}),
        ("dense", "efficient_nms", {"score_threshold": 0.0}),
        ("crowd", "efficient_nms", {"max_output_boxes": 30000}),
    ],
)
def test_scratch_memory_is_at_most_64_mb_even_if_every_score_passes(workload, name, options):
    assert 0 < _scratch(getattr(boxsieve, name), **getattr(workloads, workload)(), **options) <= 64e6


@pytest.mark.parametrize("name", sorted(set(OPERATOR_NAMES) - {"bbox_transform"}))
def test_scratch_memory_is_linear_in_the_input(name):
    """A mask of all pairs would take 2,500 bytes a box at this size."""
    call = random_call(name, 0, 20000)
    arrays = [each for value in call.values() for each in (value if isinstance(value, list) else [value])]
    assert _scratch(getattr(boxsieve, name), **call) <= 30 * sum(getattr(array, "nbytes", 0) for array in arrays)


def test_ten_times_the_kept_boxes_take_about_ten_times_the_scratch_memory():
    small, large = (_scratch(boxsieve.nms, disjoint_boxes(count), np.ones(count, "f4"), 0.5) for count in (8000, 80000))
    assert 5 * small < large < 15 * small
