"""Prometheus metrics, published through Triton's metrics port."""

import os
import threading
from dataclasses import fields
from typing import Any

from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.totals import Totals

PUBLISH_SECONDS = 0.5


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
