"""What the backend runs for one model: an operator, photo preprocessing, or an ONNX graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from boxsieve.core.engine import Array


class Request(NamedTuple):
    """Batch-first tensors by name: NumPy arrays in host memory, DLPack objects on a GPU."""

    tensors: Mapping[str, Array]
    parameters: Mapping[str, Any]


Answer = Mapping[str, Array] | Exception


class Step(Protocol):
    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one dynamic batch, in order. A request that cannot be served gets its own exception."""
