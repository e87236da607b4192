"""Measurements as pictures."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from boxsieve.bench.report import Measurement, cell_text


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
        axes.bar_label(bars, [cell_text(ratio) for ratio in ratios.values()], padding=3)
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


def concurrency_chart(curves: dict[str, list[Measurement]], path: Path) -> None:
    """Throughput and p99 latency as clients are added."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    clients = sorted({row["concurrency"] for rows in curves.values() for row in rows})
    labels = {"photos_per_s": "photos per second", "p99_ms": "p99 latency, ms"}
    for axes, key in zip(figure.subplots(1, 2), labels, strict=True):
        for index, (name, rows) in enumerate(curves.items()):
            if points := sorted((row["concurrency"], row[key]) for row in rows if key in row):
                axes.plot(*zip(*points, strict=True), "o-", color=f"C{index}", label=name)
        axes.set(xscale="log", xlabel="clients", ylabel=labels[key], ylim=(0, None))
        axes.set_xticks(clients, map(str, clients))
        axes.minorticks_off()
    figure.legend(figure.axes[0].lines, curves, loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)
