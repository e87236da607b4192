"""The CPU engine across threads, concurrent callers and forks."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxsieve
from boxsieve.cpu.engine import CPU_ENGINE
from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import run_together
from tests.ops.cases import OPERATOR_NAMES, clustered_boxes, random_call
from tests.ops.reference.geometry import corners
from tests.ops.reference.outputs import as_tuple


def _large_batch(seed, images=7):
    """Enough for several threads, and for each to outgrow its first workspace."""
    rng = np.random.default_rng(seed)
    boxes = np.float32(corners(clustered_boxes(rng, images * 3000))).reshape(images, 3000, 4)
    return {"boxes": boxes, "scores": rng.random((images, 3000, 12), np.float32)}


def _per_class(call):
    return boxsieve.onnx_nms(call["boxes"], call["scores"].transpose(0, 2, 1), 3000, 0.5)


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_the_number_of_threads_changes_no_answer(monkeypatch, threads):
    def answers(count):
        monkeypatch.setattr(CPU_ENGINE, "threads", count)
        monkeypatch.setattr(CPU_ENGINE, "_idle", [])
        calls = [_large_batch(images, images) for images in (3, 0, 1, 4)]
        merged, _ = run_together([OPERATORS["efficient_nms"].prepare(call) for call in calls])
        boxes, scores = (np.concatenate(array) for array in calls[3].values())
        split = boxsieve.box_with_nms_limit(scores, boxes, np.int32([10, 0, 8000, 3990]), cls_agnostic_bbox_reg=True)
        return _per_class(calls[3]), merged, split

    np.testing.assert_equal(answers(threads), answers(1))


def test_concurrent_callers_get_their_own_answers(monkeypatch):
    monkeypatch.setattr(CPU_ENGINE, "threads", 3)
    calls = [(getattr(boxsieve, name), random_call(name, seed, 300)) for name in OPERATOR_NAMES for seed in range(2)]
    calls += [(boxsieve.efficient_nms, _large_batch(seed)) for seed in range(3)]
    expected = [as_tuple(function(**call)) for function, call in calls]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: as_tuple(each[0](**each[1])), calls * 6))
    np.testing.assert_equal(results, expected * 6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(CPU_ENGINE, "threads", 2)
    call = _large_batch(0, 4)
    expected = boxsieve.efficient_nms(**call)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_equal(pool.apply_async(boxsieve.efficient_nms, (), call).get(120), expected)


def test_the_environment_sets_the_number_of_threads():
    program = "from boxsieve.cpu.engine import CPU_ENGINE; print(CPU_ENGINE.threads)"
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"BOXSIEVE_THREADS": "5"}) == b"5\n"
    )


@pytest.mark.parametrize(
    "late_call",
    [
        "atexit.register(call)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()",
        "threading.stack_size(1 << 60); call()",
    ],
    ids=["at exit", "after the main thread", "no thread can start"],
)
def test_a_large_batch_runs_when_the_pool_takes_no_work(late_call):
    program = f"""if True:
        import atexit, threading, numpy as np, boxsieve
        arrays = np.tile(np.float32([0, 0, 1, 1]), (3, 8000, 1)), np.ones((3, 8000, 1), np.float32)
        call = lambda: print(*boxsieve.efficient_nms(*arrays).num_detections.ravel())
        {late_call}
    """
    environment = os.environ | {"BOXSIEVE_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=300) == b"1 1 1\n"
