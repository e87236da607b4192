"""What a model's steps count. The backend publishes it."""

from dataclasses import dataclass, field
from typing import Any


def _counter(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "COUNTER", "suffix": "_total"})


def _gauge(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "GAUGE", "suffix": ""})


@dataclass(slots=True)
class Totals:
    """What one instance has done since it was loaded. `images` is published as `boxsieve_images_total`."""

    engine_calls: int = _counter("Engine calls. Each serves the merged requests of one batch")
    engine_seconds: float = _counter("Time spent in engine calls, and waiting for the GPU")
    images: int = _counter("Images in engine calls")
    candidates: int = _counter("Pairs of a box and a class that were selected for suppression")
    detections: int = _counter("Detections or proposals returned")
    refusals: int = _counter("Requests refused as malformed or over a limit")
    failures: int = _counter("Requests that failed through no fault of their own")
    host_inputs: int = _counter("Score and box tensors that reached a GPU instance in host memory")
    requests_in_progress: int = _gauge("Requests in the batch that is running")
