"""`boxsieve demo`: export, serve and detect in one go, on the CPU."""

import argparse
import hashlib
import os
from pathlib import Path

from boxsieve import __version__
from boxsieve.cli import flags
from boxsieve.cli.detect import detect_photos
from boxsieve.cli.export import add_model_flags
from boxsieve.core.errors import import_extra
from boxsieve.detectors.class_names import read_class_names
from boxsieve.detectors.options import BUILT_IN_DETECTORS, Options
from boxsieve.detectors.repository import FORMAT_VERSION, read_marker
from boxsieve.launcher.server import Server

_SAMPLE_PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png")  # free photos that come with scikit-image
_SCORE_THRESHOLD = 0.7


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="a photo, or a folder of photos (default: three samples)")
    detectors = f"{', '.join(BUILT_IN_DETECTORS)}, or an ONNX file that needs no other export flags"
    add("--detector", default="detr", metavar="NAME", help=f"{detectors} (default: %(default)s)")
    add("--json", action="store_true", help="print one line of JSON per photo")
    add("--draw", type=Path, default=Path("out/demo"), metavar="DIR", help="for the pictures (default: %(default)s)")
    add_model_flags(parser)
    flags.add_nms_flags(parser, f"The score threshold is {_SCORE_THRESHOLD} unless given; the rest is the detector's.")
    parser.set_defaults(score_threshold=_SCORE_THRESHOLD)


def run(arguments: argparse.Namespace) -> int:
    import_extra("onnxruntime", "demo")
    photos = import_extra("boxsieve.cli.photo_run", "demo").find_photos(arguments.images)
    if not photos:
        samples = Path(import_extra("skimage.data", "demo").data_dir)
        photos = [str(samples / name) for name in _SAMPLE_PHOTOS]
    class_names = arguments.class_names and read_class_names(arguments.class_names)
    options = Options(size=arguments.size, class_names=class_names, weights=arguments.weights)
    repository, model = _export_once(arguments.detector, options)

    flags.report(f"Starting Triton on {repository}")
    with Server([repository]) as server:
        flags.report(f"Detecting with {model}")
        return detect_photos(photos, server.grpc_url, model, arguments)


def _export_once(detector: str, options: Options) -> tuple[Path, str]:
    files = [] if detector in BUILT_IN_DETECTORS else [Path(detector)]
    if options.weights is not None:
        files += sorted(options.weights.iterdir()) if options.weights.is_dir() else [options.weights]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    key = hashlib.sha256(ascii((__version__, FORMAT_VERSION, detector, options, stamps)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    repository = cache / "boxsieve" / "demo" / key
    if (marker := read_marker(repository)) is not None:
        return repository, marker["ensemble"]
    exporting = import_extra("boxsieve.detectors.export", "demo")
    return repository, exporting.export(detector, repository, options, report=flags.report)
