"""`boxsieve bench`: the operators beside their peers, or with --serving behind Triton."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from boxsieve.bench import report
from boxsieve.bench.gpu_targets import beside_targets
from boxsieve.cli import flags
from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import BoxsieveError, import_extra

Results = dict[str, list[dict[str, Any]]]

_GROUPS = ("workloads", "hard", "operators", "scaling", "launch")
_CONCURRENCIES = (1, 4, 16)
_MOST_CLIENTS = 64  # an export's queue holds no more
_TITLES = {
    "limit": "A trained YOLOX, beside the limit: decoding and the network alone, in process",
    "cascade": "A classifier on each of 20 detections, from one client",
    "workloads": "Workloads",
    "hard": "Hard inputs",
    "operators": "Other operators",
    "scaling": "Ten times the boxes",
    "launch": "A padded CUDA call, against a device that does nothing",
    "fresh_sizes": "A new box count at each call",
    "latency": "A photo request to a network that costs little, from one client",
    "stalls": "Photo requests, one after another",
    "photo_load": "Photo requests under load",
    "gpu_tensor": "A tensor in shared memory, from one client",
    "gpu_memory": "GPU memory of a Triton that serves one form, with its CUDA pool",
    "gpu_targets": "Targets on an H100",
    "serving": "Behind Triton",
    "scheduling": "Scheduling",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the operators run (default: %(default)s)")
    add("--groups", nargs="+", choices=_GROUPS, default=_GROUPS, help="which tables to measure (default: all)")
    add("--only", nargs="+", default=(), metavar="NAME", help="inputs or operators, such as rpn, photos or nms")
    add(
        "--batch",
        nargs="+",
        type=flags.positive,
        default=(1, 8, 32),
        metavar="N",
        help="for the workloads (default: 1 8 32)",
    )
    add(
        "--seeds",
        type=flags.positive,
        default=3,
        metavar="N",
        help="different inputs of each case (default: %(default)s)",
    )
    add("--rounds", type=flags.positive, metavar="N", help="turns of each contender (default: 9, or 1 with --serving)")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--chart", type=Path, metavar="FILE", help="draw them, as PNG or SVG")

    add = parser.add_argument_group(
        "behind Triton", "perf_analyzer is fetched with pip if it is not on PATH. --device cuda does without it."
    ).add_argument
    add("--serving", action="store_true", help="start Triton on loopback and drive it with perf_analyzer")
    add(
        "--concurrency",
        nargs="+",
        type=flags.positive,
        metavar="N",
        help="default: 1 4 16, or with --yolox one client, and one and four for each core",
    )
    add("--seconds", type=flags.positive, default=3, metavar="S", help="of each measurement (default: %(default)s)")
    add("--photos", nargs="+", type=Path, default=(), metavar="FILE", help="to send (default: three samples)")
    add("--yolox", type=Path, metavar="FILE", help="a trained YOLOX for the first table; --only yolox skips the rest")
    add("--classifier", type=Path, metavar="FILE", help="an ImageNet network to attach to that YOLOX: --only cascade")
    add("--requests", type=flags.positive, default=12_000, metavar="N", help="to find stalls (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    charts = import_extra("boxsieve.bench.charts", "bench")
    for path in filter(None, (arguments.json, arguments.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.chart and arguments.chart.suffix.lower() not in (".png", ".svg"):
        raise BoxsieveError(f"--chart: expected a name that ends in .png or .svg, got {arguments.chart}")
    if arguments.yolox and not (arguments.serving and arguments.device == "cpu" and arguments.yolox.is_file()):
        raise BoxsieveError(f"--yolox: expected an ONNX file, with --serving on the CPU, got {arguments.yolox}")
    measured = _behind_triton(arguments) if arguments.serving else _beside_peers(arguments)
    if arguments.device == "cuda":
        measured["gpu_targets"] = beside_targets(measured)
    results = {group: rows for group, rows in measured.items() if rows}
    if not results:
        raise BoxsieveError(f"--only: no input or operator is called {' or '.join(arguments.only)}")

    machine = report.machine(arguments.device)
    print("; ".join(f"{name} {value}" for name, value in machine.items()))
    for group, rows in results.items():
        print(f"\n## {_TITLES[group]}\n\n{report.table(rows)}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "device": arguments.device, **results}, indent=1))
    compared = [row for rows in results.values() for row in rows if "peer" in row]
    if arguments.chart and (shares := results.get("limit")):
        curves = {row["model"]: [each for each in shares if each["model"] == row["model"]] for row in shares}
        charts.concurrency_chart(curves, arguments.chart)
    elif arguments.chart and (loaded := results.get("photo_load", []) + results.get("serving", [])):
        charts.serving_chart(loaded, arguments.chart)
    elif arguments.chart and compared:
        charts.speed_chart(compared, arguments.chart)

    differing = [row for row in compared if row["differing_images"]]
    for row in differing:
        where = f"{row['differing_images']} of {row['images']} images"
        print(f"{row['operator']} on {row['input']} differs from {row['peer']} in {where}", file=sys.stderr)
    if compared and not differing:
        print("\nEvery answer equals the peer's.")
    return int(bool(differing))


def _behind_triton(arguments: argparse.Namespace) -> Results:
    if arguments.device == "cuda":
        return _behind_triton_on_a_gpu(arguments)
    import_extra("torchvision", "bench")
    serving = import_extra("boxsieve.bench.serving", "server")
    if not arguments.yolox and "yolox" in arguments.only:
        raise BoxsieveError("--only yolox: expected its ONNX file, as --yolox FILE")
    wants_cascade = "cascade" in arguments.only or (arguments.classifier and not arguments.only)
    if wants_cascade and not (arguments.yolox and arguments.classifier):
        raise BoxsieveError("the cascade's table needs two ONNX files: --yolox FILE and --classifier FILE")
    if not arguments.yolox and not arguments.only:
        flags.report("The table of the machine's limit needs a trained network: pass --yolox yolox_nano.onnx")
    by_cores = sorted({min(clients, _MOST_CLIENTS) for clients in (1, usable_cores(), 4 * usable_cores())})
    concurrencies = arguments.concurrency or (by_cores if arguments.yolox else _CONCURRENCIES)
    load = serving.Load(concurrencies, arguments.seeds, arguments.rounds or 1, arguments.seconds)
    results: Results = serving.measure_serving(
        load, arguments.only, arguments.photos, arguments.requests, arguments.yolox, arguments.classifier
    )
    return results


def _behind_triton_on_a_gpu(arguments: argparse.Namespace) -> Results:
    if arguments.only:
        raise BoxsieveError("--only: --serving --device cuda has one set of tables, and measures them all")
    import_extra("torch", "bench")
    rig = import_extra("boxsieve.bench.gpu_rig", "server").this_machine()
    serving = import_extra("boxsieve.bench.gpu_serving", "server")
    load = serving.Load(
        arguments.concurrency or _CONCURRENCIES, arguments.seeds, arguments.rounds or 1, arguments.seconds
    )
    results: Results = serving.measure_gpu_serving(rig, load, arguments.photos)
    return results


def _beside_peers(arguments: argparse.Namespace) -> Results:
    operators = import_extra("boxsieve.bench.operators", "bench")
    import torch
    from tqdm import tqdm

    from boxsieve.bench.cases import EVERY_CANDIDATE, GROUPS

    groups = {**GROUPS, "launch": GROUPS["workloads"]}
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            raise BoxsieveError("--device cuda: torch finds no GPU")
        groups["workloads"] += (EVERY_CANDIDATE,)
        if importlib.util.find_spec("tensorrt"):
            groups["workloads"] += (importlib.import_module("boxsieve.bench.tensorrt_peer").CASE,)
    work = [
        (group, case, batch)
        for group in arguments.groups
        for case in groups[group]
        for batch in (arguments.batch if group in ("workloads", "launch") else (1,))
        if not arguments.only or {case.operator, case.name, case.name.split()[0]} & set(arguments.only)
    ]
    settings = operators.Settings(arguments.device, arguments.seeds, arguments.rounds or 9)
    results: Results = {group: [] for group in arguments.groups}
    for group, case, batch in tqdm(work, "Measuring", disable=None):
        results[group].append(
            (operators.measure_launch if group == "launch" else operators.measure)(case, batch, settings)
        )
    return results
