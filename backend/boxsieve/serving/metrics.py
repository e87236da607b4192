"""Prometheus metrics, published through Triton's metrics port."""

import os
import threading
from dataclasses import dataclass, field, fields
from typing import Any

from boxsieve.serving.model_config import ModelConfig

PUBLISH_SECONDS = 0.5


def _counter(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "COUNTER", "suffix": "_total"})


def _gauge(description: str) -> Any:
    return field(default=0, metadata={"description": description, "kind": "GAUGE", "suffix": ""})


@dataclass(slots=True)
class Totals:
    """What one instance has done since it was loaded. `images` is published as `boxsieve_images_total`."""

    engine_calls: int = _counter("Engine calls. Each serves the merged requests of one batch")
    engine_seconds: float = _counter("Time spent in engine calls")
    images: int = _counter("Images in engine calls")
    candidates: int = _counter("Pairs of a box and a class that were selected for suppression")
    detections: int = _counter("Detections or proposals returned")
    refusals: int = _counter("Requests refused as malformed or over a limit")
    failures: int = _counter("Requests that failed through no fault of their own")
    host_inputs: int = _counter("Score and box tensors that reached a GPU instance in host memory")
    requests_in_progress: int = _gauge("Requests in the batch that is running")


class Publisher:
    """Sends the growth of `totals` to Triton from a thread, since each update is a call to the server process."""

    def __init__(self, metric_family: Any, config: ModelConfig, totals: Totals) -> None:
        self._totals, self._published = totals, Totals()
        self._families = {
            total.name: metric_family(
                name=f"boxsieve_{total.name}{total.metadata['suffix']}",
                description=total.metadata["description"],
                kind=getattr(metric_family, total.metadata["kind"]),
            )
            for total in fields(Totals)
        }
        # Processes must not share a series: Triton frees it when the first one ends, and crashes on the next update.
        labels = {"model": config.name, "version": config.version, "process": str(os.getpid())}
        self._metrics = {name: family.Metric(labels=labels) for name, family in self._families.items()}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="boxsieve-metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._publish()
        self._metrics.clear()  # Triton requires that metrics go before their families
        self._families.clear()

    def _run(self) -> None:
        while not self._closed.wait(PUBLISH_SECONDS):
            self._publish()

    def _publish(self) -> None:
        for name, metric in self._metrics.items():
            total = getattr(self._totals, name)
            if growth := total - getattr(self._published, name):
                metric.increment(growth)
                setattr(self._published, name, total)
