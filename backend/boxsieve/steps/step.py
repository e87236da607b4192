"""A part of a model's work, such as preparing photos, a network or an operator, and when the GPU is waited for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.steps.instance_gpu import InstanceGpu
from boxsieve.steps.totals import Stage, StageClock, Totals
from boxsieve.tensorrt.loaded_plan import LoadedPlan

T = TypeVar("T")


@dataclass(slots=True)
class Request:
    """Batch-first tensors by name: NumPy arrays in host memory, DLPack objects on a GPU."""

    tensors: Mapping[str, Array]
    parameters: Mapping[str, Any]
    wanted_outputs: Collection[str] | None = None  # a step may leave out the others; None stands for all
    # Checks and counts that need the GPU's values. They run after the next wait, and fail the request by raising.
    deferred: list[Callable[[], None]] = field(default_factory=list)

    def with_tensors(self, tensors: Mapping[str, Array], wanted_outputs: Collection[str] | None = None) -> "Request":
        return Request(tensors, self.parameters, wanted_outputs, self.deferred)

    def wants(self, output: str) -> bool:
        return self.wanted_outputs is None or output in self.wanted_outputs

    def run_deferred(self) -> Exception | None:
        """Run them all, since one may count for the whole batch, and return the first failure."""
        failure = None
        while self.deferred:
            try:
                self.deferred.pop(0)()
            except Exception as error:
                failure = failure or error
        return failure


Answer = Mapping[str, Array] | Exception


class Step(Protocol):
    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one batch, in order, without waiting for the GPU. A request that fails gets its own exception."""


class HostStep(ABC):
    """A step that reads values, so it runs after a wait for the GPU. Any step may follow it."""

    def before_wait(self, request: Request) -> Mapping[str, Array]:
        """Return the tensors that `execute` gets, from either side. Work that is queued here is done by then."""
        return request.tensors

    @abstractmethod
    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one batch of NumPy arrays, in order. A request that fails gets its own exception."""


class BuiltStep(NamedTuple):
    step: Step
    stage: Stage  # under which its time is counted


class Runner:
    """Runs the steps of one instance. It waits only where work was queued on the GPU and the host needs its values."""

    def __init__(self, totals: Totals, gpu: InstanceGpu | None) -> None:
        self.clock = StageClock(totals, gpu)
        self._gpu, self._has_queued = gpu, True  # a step's constructor queues a trial run

    def run(
        self, built: BuiltStep, requests: Sequence[Request], also_fetch: Sequence[dict[str, Array]] = ()
    ) -> list[Answer]:
        """If the step needs a wait, `also_fetch` comes to the host with it."""
        step, stage = built
        with self.clock.stage(stage):
            if not isinstance(step, HostStep):
                self._start_queueing()
                return step.execute(requests)
            if self._gpu is not None and _on_gpu([request.tensors for request in requests]):
                self._start_queueing()
            needed, answers = attempt(lambda request: dict(step.before_wait(request)), requests)
            self.wait([*needed.values(), *also_fetch])
            ready = {}
            for index, tensors in needed.items():
                if failure := requests[index].run_deferred():
                    answers[index] = failure
                else:
                    ready[index] = requests[index].with_tensors(tensors, requests[index].wanted_outputs)
            answers.update(zip(ready, step.execute(list(ready.values())), strict=True))
            return in_order(answers)

    def wait(self, fetch: Sequence[dict[str, Array]] = ()) -> None:
        """Let the GPU finish, and replace the arrays of `fetch` by host arrays. They all travel together."""
        if self._gpu is None:
            return
        arrays = _on_gpu(fetch)
        if not (arrays or self._has_queued):
            return
        try:
            fetched = dict(zip(arrays, self._gpu.fetch_all(list(arrays.values())), strict=True))
        finally:
            self.clock.wait_for_gpu()
            self._has_queued = False
        for tensors in fetch:
            tensors.update({name: fetched.get(id(array), array) for name, array in tensors.items()})

    def _start_queueing(self) -> None:
        self._has_queued = True
        self.clock.mark_stream()


class Resources(NamedTuple):
    """What the steps of one model instance share."""

    totals: Totals
    gpu: InstanceGpu | None
    load_plan: Callable[[Path], LoadedPlan]
    runner: Runner  # for a step that holds other steps

    @property
    def clock(self) -> StageClock:
        return self.runner.clock


def _on_gpu(groups: Sequence[Mapping[str, Array]]) -> dict[int, Array]:
    """By identity, since one array may be both a step's input and a model's output."""
    return {id(array): array for each in groups for array in each.values() if not isinstance(array, np.ndarray)}


def together_or_apart(run: Callable[[Sequence[T]], list[Answer]], items: Sequence[T]) -> list[Answer]:
    """Run a batch, and if that fails each item alone: it may be too large for memory or time, or one is at fault."""
    try:
        return run(items)
    except Exception as error:
        if len(items) == 1:
            return [error]
    return [answer for item in items for answer in together_or_apart(run, [item])]


def attempt(prepare: Callable[[Request], T], requests: Sequence[Request]) -> tuple[dict[int, T], dict[int, Answer]]:
    """Return each request's result or else its exception, by its place in the batch."""
    prepared: dict[int, T] = {}
    failed: dict[int, Answer] = {}
    for index, request in enumerate(requests):
        try:
            prepared[index] = prepare(request)
        except Exception as error:
            failed[index] = error
    return prepared, failed


def in_order(answers: Mapping[int, Answer]) -> list[Answer]:
    return [answers[index] for index in range(len(answers))]
