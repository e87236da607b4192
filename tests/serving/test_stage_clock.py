"""Seconds by stage, on a clock that the test moves. `tests/deploy/test_alerts.py` reads them from a live server."""

import threading
from types import SimpleNamespace

import pytest

from boxsieve.steps import totals as module
from boxsieve.steps.step import BuiltStep, HostStep, Request, Runner
from boxsieve.steps.totals import StageClock, Totals


@pytest.fixture
def host(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def spent(totals):
    return {stage: seconds for stage, seconds in totals.stage_seconds.items() if seconds}


def test_threads_share_each_moment_and_idle_time_is_left_out(host):
    clock = StageClock(totals := Totals(), None)
    inside, done = threading.Barrier(3), threading.Event()

    def work(stage):
        with clock.stage(stage):
            inside.wait()
            done.wait()

    threads = [threading.Thread(target=work, args=[stage]) for stage in ("decoding", "scaling")]
    host.now += 100
    with clock.stage("finishing"):
        host.now += 1
        with clock.stage("network"):
            host.now += 2
        for thread in threads:
            thread.start()
        inside.wait()
        host.now += 8
        done.set()
        for thread in threads:
            thread.join()

    assert spent(totals) == {"finishing": 1, "network": 2, "decoding": 4, "scaling": 4}


class LaggingGpu:
    """Its stream gets to a mark once all earlier work is done."""

    def __init__(self, host):
        self.host, self.device, self.free_at, self.waits = host, self, 0.0, 0

    def mark(self):
        return max(self.host.now, self.free_at)

    def seconds_between(self, start, end):
        assert end <= self.host.now
        return end - start

    def fetch_all(self, arrays):
        return arrays

    def synchronize(self):
        self.host.now, self.waits = self.mark(), self.waits + 1


def test_queued_work_counts_under_the_step_that_queued_it_and_not_under_the_one_that_waits(host):
    totals, gpu = Totals(), LaggingGpu(host)
    runner = Runner(totals, gpu)

    def queueing(stage, seconds):
        def execute(requests):
            gpu.free_at = gpu.mark() + seconds
            host.now += 1
            return [{}]

        return BuiltStep(SimpleNamespace(execute=execute), stage)

    class Finishing(HostStep):
        def execute(self, requests):
            host.now += 3
            return [{}]

    for step in queueing("network", 20), queueing("nms", 2), BuiltStep(Finishing(), "finishing"):
        runner.run(step, [Request({}, {})])
    runner.wait()

    assert spent(totals) == {"network": 20, "nms": 2, "finishing": 3}
    assert (host.now, gpu.waits) == (25, 1)
