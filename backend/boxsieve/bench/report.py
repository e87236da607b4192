"""Tables in Markdown, and the machine they were measured on."""

import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from boxsieve.core.cores import usable_cores

Measurement = Mapping[str, Any]

_HEADINGS = {
    "input": "Input",
    "operator": "Operator",
    "batch": "Batch",
    "boxsieve_ms": "boxsieve ms",
    "replay_ms": "Graph replay ms",
    "all_cores_ms": "All cores ms",
    "peer": "Peer",
    "peer_ms": "Peer ms",
    "attached_ms": "Attached ms",
    "cropping_ms": "Client that crops ms",
    "times_faster": "Times faster",
    "time_over_peer": "Time over the peer's",
    "floor_ms": "Floor ms",
    "launches": "Launches",
    "python_us": "Python µs",
    "scratch_mb": "Scratch MB",
    "kernels_us": "Each kernel's µs",
    "model": "Model",
    "median_ms": "Median ms",
    "over_baseline": "Over the baseline",
    "requests": "Requests",
    "stalls": "Over 400 ms",
    "slowest_ms": "Slowest ms",
    "transport": "Transport",
    "concurrency": "Concurrency",
    "requests_per_second": "Requests/s",
    "photos_per_s": "Photos/s",
    "share_of_limit": "Share of the limit",
    "share_of_nothing": "% of do-nothing",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "mean_batch": "Mean batch",
    "largest_batch": "Largest batch",
    "over_network_ms": "Over the network ms",
    "loaded_mb": "Loaded MB",
    "after_load_mb": "After the requests MB",
    "stage": "Stage",
    "stage_ms": "ms",
    "percent": "%",
    "runtime": "Network run by",
    "target": "Target",
    "measured": "Measured",
    "verdict": "Verdict",
}


def machine(device: str) -> dict[str, str]:
    processors = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", processors.read_text()) if processors.exists() else []
    facts = {"CPU": f"{names[0] if names else platform.machine()}, {usable_cores()} cores"}
    if device == "cuda":
        import torch

        facts["GPU"] = torch.cuda.get_device_name()
    # Those that the run used. Metadata would miss a checkout that is not installed, and builds such as onnxruntime-gpu.
    packages = ("boxsieve", "numpy", "numba", "cupy", "torch", "torchvision", "onnxruntime")
    versions = {name: str(sys.modules[name].__version__) for name in packages if name in sys.modules}
    return facts | {"Python": platform.python_version()} | versions


def table(rows: Sequence[Measurement]) -> str:
    keys = [key for key in _HEADINGS if any(key in row for row in rows)]
    cells = [[_HEADINGS[key] for key in keys], *([cell_text(row.get(key, "")) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [" | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in cells]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def cell_text(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.{2 + (value < 1)}f}"
