"""The targets for an H100 or H200, beside what a run measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Measurement = Mapping[str, Any]

_REPLAY_MICROSECONDS = {"rpn": 150, "roi_head": 50, "dense": 50}  # for one image
_REPLAY_FACTORS = {1: 1, 8: 2}  # by batch
_PEER_BATCH, _TIMES_FASTER = 8, 10
_OVER_NETWORK_MS = 1


def beside_targets(results: Mapping[str, Sequence[Measurement]]) -> list[dict[str, Any]]:
    """Return a row for each measurement that has a target."""
    rows = [row for each in results.get("workloads", ()) for row in _of_operator(each)]
    for each in results.get("gpu_tensor", ()):
        if (over := each.get("over_network_ms")) is not None:
            target = f"ms over the network ({each['runtime']}): at most {_OVER_NETWORK_MS}"
            rows.append(_row(each, target, over, over <= _OVER_NETWORK_MS))
    return rows


def _of_operator(row: Measurement) -> Iterator[dict[str, Any]]:
    workload = row["input"].split()[0]
    if workload not in _REPLAY_MICROSECONDS:
        return
    if row["batch"] in _REPLAY_FACTORS:
        most, measured = _REPLAY_MICROSECONDS[workload] * _REPLAY_FACTORS[row["batch"]], 1000 * row["replay_ms"]
        yield _row(row, f"µs in graph replay: at most {most}", measured, measured <= most)
    if (row["batch"], row["peer"]) == (_PEER_BATCH, "torchvision"):
        ratio = row["times_faster"]
        yield _row(row, f"times torchvision: at least {_TIMES_FASTER}", ratio, ratio >= _TIMES_FASTER)


def _row(source: Measurement, target: str, measured: float, is_met: bool) -> dict[str, Any]:
    named = {key: source[key] for key in ("input", "operator", "batch", "model", "transport") if key in source}
    return named | {"target": target, "measured": measured, "verdict": "met" if is_met else "MISSED"}
