"""What a model's steps count, and the clock that shares their time among stages. The backend publishes it."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from boxsieve.steps.instance_gpu import InstanceGpu

Stage = Literal["decoding", "scaling", "network", "nms", "finishing"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def _counter(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "COUNTER", "suffix": "_total"})


def _gauge(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "GAUGE", "suffix": ""})


@dataclass(slots=True)
class Totals:
    """What one instance has done since it was loaded. `images` is published as `boxsieve_images_total`."""

    stage_seconds: dict[Stage, float] = field(
        default_factory=lambda: dict.fromkeys(STAGES, 0.0),
        metadata=_counter("Time by stage. Together, the time that an instance was busy").metadata,
    )
    engine_calls: int = _counter("Engine calls. Each serves the merged requests of one batch")
    engine_seconds: float = _counter("Time spent in engine calls, and waiting for the GPU")
    images: int = _counter("Images in engine calls")
    candidates: int = _counter("Pairs of a box and a class that were selected for suppression")
    detections: int = _counter("Detections or proposals returned")
    refusals: int = _counter("Requests refused as malformed or over a limit")
    failures: int = _counter("Requests that failed through no fault of their own")
    host_inputs: int = _counter("Score and box tensors that reached a GPU instance in host memory")
    requests_in_progress: int = _gauge("Requests in the batch that is running")


class StageClock:
    """Gives each moment of an instance's work to one stage, or in equal parts to those that its threads are in.

    A GPU works long after a step has queued its part. There a step's time is read from the stream, at the next wait.
    """

    def __init__(self, totals: Totals, gpu: InstanceGpu | None) -> None:
        self._totals, self._gpu = totals, gpu
        self._lock, self._since = threading.Lock(), time.perf_counter()
        self._stacks: dict[int, list[Stage]] = {}  # by thread, in the order in which they began
        # For each step since the last wait: the stream's mark at its start, and the host's seconds.
        self._spans: list[tuple[object, dict[Stage, float]]] = []

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        """Count a block's time under `stage`, and not under the one around it. Any thread may call this."""
        thread = threading.get_ident()
        with self._lock:
            self._settle()
            stack = self._stacks.setdefault(thread, [])
            stack.append(stage)
        try:
            yield
        finally:
            with self._lock:
                self._settle()
                stack.pop()
                if not stack:
                    del self._stacks[thread]

    def mark_stream(self) -> None:
        """Call this before a step that may queue work."""
        if self._gpu is not None:
            with self._lock:
                self._settle()
                self._spans.append((self._gpu.mark(), collections.defaultdict(float)))

    def wait_for_gpu(self) -> None:
        assert self._gpu is not None
        with self._lock:
            self._settle()
            spans, self._spans, started = [*self._spans, (self._gpu.mark(), {})], [], self._since
            self._gpu.device.synchronize()
            if len(spans) > 1:
                self._since = time.perf_counter()  # the marks account for the wait
            self._totals.engine_seconds += time.perf_counter() - started
            for (start, on_host), (end, _) in itertools.pairwise(spans):
                seconds = self._gpu.seconds_between(start, end)
                for stage, part in on_host.items():
                    self._totals.stage_seconds[stage] += seconds * part / sum(on_host.values())

    def _settle(self) -> None:
        now = time.perf_counter()
        elapsed, self._since = now - self._since, now
        if self._stacks and elapsed:
            stages = [stack[-1] for stack in self._stacks.values()]
            working = stages[1:] or stages  # the first thread waits for those that it gave work
            seconds = self._spans[-1][1] if self._spans else self._totals.stage_seconds
            for stage in working:
                seconds[stage] += elapsed / len(working)
