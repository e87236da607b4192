"""`boxsieve demo`: export, serve and detect in one go, on the GPU where that works."""

import argparse
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boxsieve import __version__
from boxsieve.cli import client_flags, flags
from boxsieve.cli.check import GPU_ERRORS, find_gpus
from boxsieve.cli.detect import detect_photos
from boxsieve.cli.export import add_model_flags
from boxsieve.core.class_names import read_class_names
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.options import BUILT_IN_DETECTORS, PRESETS, Options
from boxsieve.detectors.runtimes import TARGETS, runtime_for
from boxsieve.launcher.server import Server
from boxsieve.repository.manifest import FORMAT_VERSION
from boxsieve.repository.revisions import current_revisions, read_recipes
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.driver import driver_cuda_version
from boxsieve.tensorrt.library import import_tensorrt, name_and_version
from boxsieve.tensorrt.recipes import PLAN_FILE

_SAMPLE_PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png")  # free photos that come with scikit-image
_SCORE_THRESHOLD = 0.7
_TRIAL_SECONDS = 60
_GPU_BATCH = 2  # a plan holds memory for its largest batch, and the built-in detectors' canvases are large


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="a photo, or a folder of photos (default: three samples)")
    detectors = f"{', '.join(BUILT_IN_DETECTORS)}, or an ONNX file that needs no other export flags"
    add("--detector", default="detr", metavar="NAME", help=f"{detectors} (default: %(default)s)")
    add("--target", choices=TARGETS, help="use only this (default: tensorrt where it works, else cpu)")
    add("--fuse", action="store_true", help="run all steps in one model, in place of an ensemble")
    add("--json", action="store_true", help="print one line of JSON per photo")
    add("--draw", type=Path, default=Path("out/demo"), metavar="DIR", help="for the pictures (default: %(default)s)")
    add("--preprocess", choices=PRESETS, help="how an ONNX file takes its pixels, where it does not say")
    add_model_flags(parser)
    flags.add_nms_flags(parser, f"The score threshold is {_SCORE_THRESHOLD} unless given; the rest is the detector's.")
    client_flags.add_tile_flags(parser)
    parser.set_defaults(score_threshold=_SCORE_THRESHOLD)


def run(arguments: argparse.Namespace) -> int:
    import_extra("onnxruntime", "demo")
    photos = import_extra("boxsieve.cli.photo_run", "demo").find_photos(arguments.images)
    if not photos:
        samples = Path(import_extra("skimage.data", "demo").data_dir)
        photos = [str(samples / name) for name in _SAMPLE_PHOTOS]
    with contextlib.ExitStack() as cleanup:
        server, model, device = _serve_on_best_device(arguments, cleanup)
        flags.report(f"Detecting with {model} on {device}")
        return detect_photos(photos, server.grpc_url, model, arguments)


class _GpuUnusable(BoxsieveError):
    """Unlike a bad flag or file, which would fail on the CPU as well."""


@contextlib.contextmanager
def _needing_the_gpu() -> Iterator[None]:
    try:
        yield
    except (*GPU_ERRORS, ValueError) as error:
        raise _GpuUnusable(f"the GPU cannot be used: {' '.join(str(error).split())}") from error


def _serve_on_best_device(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> tuple[Server, str, str]:
    """Return a running server, its photo model, and the device and the runtime in words."""
    if arguments.target is None or runtime_for(arguments.target).on_gpu:
        try:
            return _serve_on_gpu(arguments, cleanup)
        except _GpuUnusable as error:
            if arguments.target:
                raise
            flags.report(f"Running on the CPU, since {error}")
    repository, model = _export_once(arguments, "cpu")
    flags.report(f"Starting Triton on {repository}")
    device = f"the CPU, with ONNX Runtime {import_extra('onnxruntime', 'demo').__version__} and the CPU engine"
    return cleanup.enter_context(Server([repository], models=[model])), model, device


def _serve_on_gpu(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> tuple[Server, str, str]:
    with _needing_the_gpu():
        driver_cuda_version()  # without a driver, what else is missing does not matter
        library, gpu = name_and_version(import_tensorrt()), find_gpus()[0]
    device = f"the GPU ({gpu}), with {library} and the CUDA engine"
    repository, model = _export_once(arguments, "tensorrt", plans_for=device)
    with _needing_the_gpu(), contextlib.ExitStack() as trial:
        for recipe in read_recipes(repository):
            if not all((repository / folder / PLAN_FILE).is_file() for folder in recipe.folders):
                flags.report(f"Building {recipe.folder}/{PLAN_FILE} with {library}, once, which can take minutes")
                build_plans(repository, [recipe])
        flags.report(f"Starting Triton on {repository}")
        # Triton would load the plans on every card, and they were built for the first.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        server = trial.enter_context(
            Server([repository], models=[model], environment={"CUDA_VISIBLE_DEVICES": first_gpu})
        )
        _try_a_photo(server, model)  # once results are printed, it is too late to start again
        cleanup.push(trial.pop_all())
    return server, model, device


def _try_a_photo(server: Server, model: str) -> None:
    from boxsieve.client import Client

    with Client(server.grpc_url, deadline=_TRIAL_SECONDS) as client:
        client.detect(model, np.full((64, 64, 3), 128, np.uint8))


def _export_once(arguments: argparse.Namespace, target: str, plans_for: str = "") -> tuple[Path, str]:
    """`plans_for` names the card and the TensorRT, since no other can load their plans."""
    detector, built_in = arguments.detector, arguments.detector in BUILT_IN_DETECTORS
    options = Options(
        size=arguments.size,
        class_names=arguments.class_names and read_class_names(arguments.class_names),
        max_batch_size=_GPU_BATCH if built_in and plans_for else None,
        weights=arguments.weights,
        preprocess=arguments.preprocess,
    )
    files = [] if built_in else [Path(detector)]
    if options.weights is not None:
        files += sorted(options.weights.iterdir()) if options.weights.is_dir() else [options.weights]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    settings = (__version__, FORMAT_VERSION, detector, options, stamps, target, plans_for, arguments.fuse)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    repository = cache / "boxsieve" / "demo" / hashlib.sha256(ascii(settings).encode()).hexdigest()[:12]
    if names := list(current_revisions(repository)):
        return repository, names[0]
    export = import_extra("boxsieve.detectors.export", "demo").export
    return repository, export(
        detector, repository, options, target=target, build=not plans_for, fuse=arguments.fuse, report=flags.report
    )
