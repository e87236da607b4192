"""Prometheus metrics, published through Triton's metrics port."""

import os
import re
import threading
from dataclasses import asdict, fields
from typing import Any

from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.totals import Totals

PUBLISH_SECONDS = 0.5


class Publisher:
    """Sends the growth of `totals` to Triton from a thread, since each update is a call to the server process."""

    def __init__(self, metric_family: Any, config: ModelConfig, totals: Totals) -> None:
        self._totals = totals
        self._families = {
            total.name: metric_family(
                name=f"boxsieve_{total.name}{total.metadata['suffix']}",
                description=total.metadata["description"],
                kind=getattr(metric_family, total.metadata["kind"]),
            )
            for total in fields(Totals)
        }
        model = re.sub("@[ab]+$", "", config.name)  # as clients know it, where `serve --watch` gives it a private name
        # Processes must not share a series: Triton frees it when the first one ends, and crashes on the next update.
        labels = {"model": model, "version": config.version, "process": str(os.getpid())}
        self._published = _series(Totals())
        self._metrics = {
            (name, stage): self._families[name].Metric(labels=labels | {"stage": stage} if stage else labels)
            for name, stage in self._published
        }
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
        for series, total in _series(self._totals).items():
            if growth := total - self._published[series]:
                self._metrics[series].increment(growth)
                self._published[series] = total


def _series(totals: Totals) -> dict[tuple[str, str], float]:
    """Return each value by its total's name and its stage, which is empty for most."""
    return {
        (name, stage): value
        for name, total in asdict(totals).items()
        for stage, value in (total if isinstance(total, dict) else {"": total}).items()
    }
