"""Timing contenders in turn, so that a busy machine slows them all alike."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

TimedCall = Callable[[], object]
_SECONDS_PER_TURN = 0.02
_SECONDS_PER_CASE = 20.0  # slow peers end a case early, but each contender gets one full round
_HEAD_START_CYCLES = 10**8


def interleaved_milliseconds(contenders: Mapping[str, Sequence[TimedCall]], rounds: int) -> dict[str, float]:
    """Return each contender's median time on a seed, averaged over the seeds.

    A contender has a run for each seed. Its turn cycles through them, so that no input repeats back to back.
    """
    samples: dict[str, list[list[float]]] = {name: [[] for _ in runs] for name, runs in contenders.items()}
    case_ends = time.perf_counter() + _SECONDS_PER_CASE
    for _ in range(rounds):
        for name, runs in contenders.items():
            turn_ends = time.perf_counter() + _SECONDS_PER_TURN
            while True:
                for times, run in zip(samples[name], runs, strict=True):
                    start = time.perf_counter()
                    run()
                    times.append(time.perf_counter() - start)
                if time.perf_counter() > turn_ends:
                    break
        if time.perf_counter() > case_ends:
            break
    return {name: 1000 * statistics.fmean(map(statistics.median, seeds)) for name, seeds in samples.items()}


def replay_milliseconds(runs: Sequence[TimedCall], replays: int = 200) -> float:
    """Return the GPU's median time for a run that is captured in a CUDA graph, averaged over the seeds."""
    import torch

    medians = []
    for run in runs:
        graph = _captured(run)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
        # With the GPU held up, the host queues ahead of it, so the host's launch time never lies between two events.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for start, stop in events:
            start.record()
            graph.replay()
            stop.record()
        torch.cuda.synchronize()
        medians.append(statistics.median(start.elapsed_time(stop) for start, stop in events))
    return statistics.fmean(medians)


def kernel_microseconds(run: TimedCall, replays: int = 20) -> dict[str, float]:
    """Return each kernel's mean time in a replay, in the order of their launches."""
    import torch

    graph, times = _captured(run), collections.defaultdict[str, float](float)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
    for event in profile.events():
        if event.device_type.name == "CUDA":
            times[event.name] += event.device_time / replays
    return dict(times)


def _captured(run: TimedCall) -> Any:
    import torch

    run()  # compiling and uploading constants cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph
