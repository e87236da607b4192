"""`boxsieve profile`: perf_analyzer on an export with the user's photos, and where a request's time goes."""

import argparse
import io
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from boxsieve.bench.perf_analyzer import PerfAnalyzer
from boxsieve.bench.report import table
from boxsieve.cli import flags
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.launcher.repositories import Repositories, read_config
from boxsieve.launcher.server import Server

_MOST_BYTES = 256 << 20  # perf_analyzer holds all photos in memory, several times


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "perf_analyzer is fetched with pip if it is not on PATH. It shares the cores with the server."
    add = parser.add_argument
    add("repository", type=Path, metavar="DIR", help="a repository that export wrote")
    add("--model", required=True, metavar="NAME", help="its model that takes photos")
    add("--sample", required=True, nargs="+", metavar="PHOTO", help="photos or folders of them, sent in turn")
    add(
        "--concurrency",
        nargs="+",
        type=flags.positive,
        default=(1, 2, 4, 8),
        metavar="N",
        help="requests in flight; the time by stage is the first's (default: 1 2 4 8)",
    )
    add("--seconds", type=flags.positive, default=4, metavar="S", help="at least, for each (default: %(default)s)")
    add("--json", action="store_true", help="print one object, with runs and stages_ms")
    add("--chart", type=Path, metavar="FILE", help="draw throughput and latency, as PNG or SVG")
    add("--save-input", type=Path, metavar="FILE", help="keep the photos as perf_analyzer's --input-data")


def run(arguments: argparse.Namespace) -> int:
    profiling = import_extra("boxsieve.bench.profile", "server")
    _check_model(arguments.repository, arguments.model)
    photos = _read_photos(arguments.sample)
    if arguments.chart and arguments.chart.suffix.lower() not in (".png", ".svg"):
        raise BoxsieveError(f"--chart: expected a name that ends in .png or .svg, got {arguments.chart}")
    charts = arguments.chart and import_extra("boxsieve.bench.charts", "bench")
    for path in filter(None, (arguments.chart, arguments.save_input)):
        path.parent.mkdir(parents=True, exist_ok=True)

    flags.report(f"Starting Triton with {arguments.model}")
    server = Server([arguments.repository], models=[arguments.model])
    with server, tempfile.TemporaryDirectory(prefix="boxsieve_") as scratch:
        request_seconds = profiling.warm_up(server, arguments.model, photos)
        analyzer = PerfAnalyzer(Path(scratch))
        inputs = analyzer.write_photos("photos", list(photos.values()))
        if arguments.save_input:
            inputs = shutil.copyfile(inputs, arguments.save_input)
        concurrencies = list(dict.fromkeys(arguments.concurrency))
        profile = profiling.sweep(
            server, analyzer, arguments.model, inputs, concurrencies, arguments.seconds, request_seconds, flags.report
        )

    runs = [
        {"concurrency": clients, "photos_per_s": x.requests_per_second, "p50_ms": x.p50_ms, "p99_ms": x.p99_ms}
        for clients, x in profile.runs.items()
    ]
    notes = [profile.bound(), "", "It ran:", *(each.command for each in profile.runs.values())]
    if arguments.json:
        print(json.dumps({"runs": runs, "stages_ms": profile.stages_ms}))
        for line in notes:
            flags.report(line)
    else:
        latency = runs[0]["p50_ms"]
        stages = [
            {"stage": x, "stage_ms": ms, "percent": round(100 * ms / latency)} for x, ms in profile.stages_ms.items()
        ]
        print(f"{table(runs)}\n\nA request at concurrency {concurrencies[0]}:\n\n{table(stages)}\n")
        print(flags.printable("\n".join(notes)))
    if charts:
        charts.concurrency_chart({arguments.model: runs}, arguments.chart)
    return 0


def _check_model(repository: Path, name: str) -> None:
    (folder,) = (model for model in Repositories([repository], [name]).models if model.name == name)
    if (inputs := [each.name for each in read_config(folder).input]) != ["image"]:
        raise BoxsieveError(f"--model: expected a model that takes photos as 'image', but {name} takes {inputs}")


def _read_photos(names: Sequence[str]) -> dict[str, bytes]:
    from boxsieve.cli.photo_run import find_photos
    from boxsieve.photos.reading import open_photo

    photos, room = {}, _MOST_BYTES
    for name in find_photos(names):
        if Path(name).is_dir():
            raise BoxsieveError(f"--sample: {name} holds no photos")
        with open(name, "rb") as file:
            photos[name] = file.read(room + 1)
        if (room := room - len(photos[name])) < 0:
            raise BoxsieveError(f"--sample: expected photos of at most {_MOST_BYTES >> 20} MB together")
        try:
            open_photo(io.BytesIO(photos[name]), name)
        except ValueError as error:
            raise BoxsieveError(f"--sample: {error}") from error
    return photos
