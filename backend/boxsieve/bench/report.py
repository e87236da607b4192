"""Tables in Markdown, charts, and the machine they were measured on."""

import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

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
    "share_of_nothing": "% of do-nothing",
    "p99_ms": "p99 ms",
    "mean_batch": "Mean batch",
    "largest_batch": "Largest batch",
    "over_network_ms": "Over the network ms",
    "loaded_mb": "Loaded MB",
    "after_load_mb": "After the requests MB",
    "runtime": "Network run by",
    "target": "Target",
    "measured": "Measured",
    "verdict": "Verdict",
}


def machine(device: str) -> dict[str, str]:
    processors = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", processors.read_text()) if processors.exists() else []
    facts = {"CPU": f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"}
    if device == "cuda":
        import torch

        facts["GPU"] = torch.cuda.get_device_name()
    # Those that the run used. Metadata would miss a checkout that is not installed, and builds such as onnxruntime-gpu.
    packages = ("boxsieve", "numpy", "numba", "cupy", "torch", "torchvision", "onnxruntime")
    versions = {name: str(sys.modules[name].__version__) for name in packages if name in sys.modules}
    return facts | {"Python": platform.python_version()} | versions


def table(rows: Sequence[Measurement]) -> str:
    keys = [key for key in _HEADINGS if any(key in row for row in rows)]
    cells = [[_HEADINGS[key] for key in keys], *([_text(row.get(key, "")) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [" | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in cells]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def _text(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.{2 + (value < 1)}f}"


def speed_chart(rows: Sequence[Measurement], path: Path) -> None:
    """One bar for each case at its smallest batch."""
    batch = min(row["batch"] for row in rows)
    firsts: dict[tuple[str, str], Measurement] = {}
    for row in rows:
        if row["batch"] == batch:
            firsts.setdefault((row["operator"], row["input"]), row)  # the growth table measures some again
    rows = list(firsts.values())
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(row["peer"] for row in rows):
        ratios = {place: row["times_faster"] for place, row in enumerate(rows) if row["peer"] == peer}
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, label=peer)
        axes.bar_label(bars, [_text(ratio) for ratio in ratios.values()], padding=3)
    axes.set_yticks(range(len(rows)), [f"{row['operator']}: {row['input']}" for row in rows])
    axes.set(xscale="log", xlabel="times faster than the peer", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside upper right", ncols=4)
    figure.savefig(path, dpi=100)


def serving_chart(rows: Sequence[Measurement], path: Path) -> None:
    """Throughput against p99 latency as concurrency rises, with a panel for each input."""
    names, models = (list(dict.fromkeys(row[key] for row in rows)) for key in ("input", "model"))
    figure = Figure(figsize=(4 * len(names) + 1, 4.5), layout="constrained")
    legend = {}
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for model, transport in dict.fromkeys((row["model"], row["transport"]) for row in rows if row["input"] == name):
            points = [row for row in rows if (row["input"], row["model"], row["transport"]) == (name, model, transport)]
            xs, ys = ([point[key] for point in points] for key in ("requests_per_second", "p99_ms"))
            style = "o-" if transport == "gRPC" else "s--"
            (legend[f"{model}, {transport}"],) = axes.plot(xs, ys, style, color=f"C{models.index(model)}")
        axes.set(title=name, xlabel="requests per second", ylabel="p99 latency, ms", xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)
