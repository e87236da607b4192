"""All that serving asks of a network on a GPU. TensorRT is one implementation, and stand-ins are the others."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

BatchShape = tuple[int, ...]  # with the batch axis
ALIGNMENT = 256  # bytes, of each address


class PlanInput(NamedTuple):
    dtype: np.dtype
    smallest: BatchShape
    largest: BatchShape


class LoadedPlan(Protocol):
    """It is loaded and used with its GPU as the thread's current one."""

    inputs: Mapping[str, PlanInput]
    outputs: Mapping[str, np.dtype]

    def set_input_shapes(self, shapes: Mapping[str, BatchShape]) -> Mapping[str, BatchShape]:
        """Choose the shapes of the next execution, each within its input's range, and return every output's."""

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        """Queue one execution, without waiting. Every input and output has an address, of C-ordered GPU memory."""
