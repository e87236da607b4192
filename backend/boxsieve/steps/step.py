"""A part of a model's work: preparing photos, a network, an operator, or several of those fused."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from boxsieve.core.engine import Array
from boxsieve.steps.instance_gpu import InstanceGpu
from boxsieve.steps.totals import Totals
from boxsieve.tensorrt.loaded_plan import LoadedPlan

T = TypeVar("T")


@dataclass(slots=True)
class Request:
    """Batch-first tensors by name: NumPy arrays in host memory, DLPack objects on a GPU."""

    tensors: Mapping[str, Array]
    parameters: Mapping[str, Any]
    wanted_outputs: Collection[str] | None = None  # a step may leave out the others; None stands for all
    # Steps add what needs the GPU's results. It runs after the batch's one wait, and fails the request by raising.
    deferred: list[Callable[[], None]] = field(default_factory=list)

    def with_tensors(self, tensors: Mapping[str, Array], wanted_outputs: Collection[str] | None = None) -> "Request":
        return Request(tensors, self.parameters, wanted_outputs, self.deferred)

    def wants(self, output: str) -> bool:
        return self.wanted_outputs is None or output in self.wanted_outputs


Answer = Mapping[str, Array] | Exception


class Step(Protocol):
    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one batch, in order, without waiting for the GPU. A request that fails gets its own exception."""


class Resources(NamedTuple):
    """What the steps of one model instance share."""

    totals: Totals
    gpu: InstanceGpu | None
    load_plan: Callable[[Path], LoadedPlan]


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
