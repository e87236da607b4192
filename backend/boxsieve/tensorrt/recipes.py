"""What a plan is built from, and where it goes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

GRAPH_FILE = "model.onnx"
PLAN_FILE = "model.plan"  # the name that Triton's TensorRT backend looks for
CHECKSUM_FILE = f"{PLAN_FILE}.sha256"  # a build leaves it, which tells its plan from one that a user put there


class PlanRecipe(NamedTuple):
    folder: str  # holds the graph and receives the plan; relative to the model repository
    dynamic_inputs: Mapping[str, Sequence[tuple[int, ...]]]  # the smallest, usual and largest dims of one image
    max_batch_size: int
    copies: Sequence[str] = ()  # further folders that get the same plan

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "PlanRecipe":
        ranges = {name: list(map(tuple, dims)) for name, dims in fields["dynamic_inputs"].items()}
        return cls(fields["folder"], ranges, fields["max_batch_size"], tuple(fields["copies"]))

    @property
    def folders(self) -> list[str]:
        return [self.folder, *self.copies]

    def profile(self, name: str) -> list[tuple[int, ...]]:
        """Return an input's smallest, tuned and largest shape. Kernels are tuned for the full batches of peak load."""
        batches = (1, self.max_batch_size, self.max_batch_size)
        return [(batch, *dims) for batch, dims in zip(batches, self.dynamic_inputs[name], strict=True)]
