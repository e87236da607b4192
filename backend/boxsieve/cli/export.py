"""`boxsieve export`: a detector as a Triton model repository."""

import argparse
import contextlib
import dataclasses
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from boxsieve.cli import flags
from boxsieve.cli.source_flags import add_head_flags, add_input_flags
from boxsieve.core.class_names import read_class_names
from boxsieve.core.errors import import_extra
from boxsieve.detectors.options import BUILT_IN_DETECTORS, DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.runtimes import DEFAULT_TARGET, TARGETS
from boxsieve.repository.changes import KEPT_REVISIONS
from boxsieve.steps.canvas import Filter
from boxsieve.tensorrt.script import BUILD_SCRIPT


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("detector", metavar="DETECTOR", help=f"{', '.join(BUILT_IN_DETECTORS)}, or the path of an ONNX file")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder, or an earlier export to add to")
    add("--name", help="of the model (default: the detector's, or the file's)")
    add_keep_flag(parser)
    add("--detach", nargs="+", action="extend", metavar="X", help="attached networks to leave out; the others stay")
    add("--target", choices=TARGETS, default=DEFAULT_TARGET, help="what runs the networks (default: %(default)s)")
    add("--fuse", action="store_true", help="run all steps in one model and process, in place of an ensemble")
    add("--fp16", action="store_true", help="for tensorrt: run convolutions and matrix products in half precision")
    add("--no-build", action="store_true", help="for tensorrt: leave the plans to boxsieve build or DIR/build_plans.sh")
    add("--max-batch-size", type=flags.positive, metavar="N", help=f"default: {DEFAULT_MAX_BATCH_SIZE}")
    add("--filter", choices=get_args(Filter), help="OpenCV's or Pillow's bilinear filter, or OpenCV's cubic")
    add_model_flags(parser)
    flags.add_nms_flags(parser, "The model's defaults, in place of the detector's own.")
    add_input_flags(parser)
    add_head_flags(parser)
    _add_trial_flags(parser)


def add_keep_flag(parser: argparse.ArgumentParser) -> None:
    kept = "revisions to keep, besides any that hold your files or that a server uses (default: %(default)s)"
    parser.add_argument("--keep", type=flags.positive, default=KEPT_REVISIONS, metavar="N", help=kept)


def _add_trial_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the trial run", "Export tries the detector before it writes it.").add_argument
    add("--sample", type=Path, nargs="+", action="extend", metavar="PHOTO", help="default: a photo of an astronaut")
    add("--draw", type=Path, metavar="FILE", help="save the first photo with its best detections")
    add("--trust-layout", action="store_true", help="only warn where the trial contradicts the flags")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="PATH", help="a torchvision detector's checkpoint, or a saved folder for detr")
    add("--class-names", type=Path, metavar="FILE", help="one name per line, or a CSV, YAML or JSON file")
    add("--size", type=flags.size, metavar="HxW", help="one canvas for all photos, in place of their own sizes")


def run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments)
    extra = "export" if arguments.detector in BUILT_IN_DETECTORS else "onnx"
    exporting = import_extra("boxsieve.detectors.export", extra)
    with cleaning_up_when_stopped():
        name = exporting.export(
            arguments.detector,
            arguments.out,
            options,
            name=arguments.name,
            target=arguments.target,
            fp16=arguments.fp16,
            build=not arguments.no_build,
            fuse=arguments.fuse,
            report=flags.report,
            samples=arguments.sample or (),
            draw=arguments.draw,
            trust_layout=arguments.trust_layout,
            keep=arguments.keep,
            detach=arguments.detach or (),
            command=recorded_command(arguments.words, arguments.out),
        )

    kind = "fused models" if arguments.fuse else "ensembles"
    print(f"Wrote the {kind} {name} and {name}_tensor for the target {arguments.target}. Next:")
    if arguments.no_build:
        print(f"  boxsieve build {shlex.quote(str(arguments.out))}  # on the machine with the GPU")
        print(f"  {shlex.quote(str(arguments.out.absolute() / BUILD_SCRIPT))}  # or in NVIDIA's Triton image")
    print(f"  boxsieve serve {shlex.quote(str(arguments.out))}\n  boxsieve detect PHOTO --model {name}")
    return 0


def options_of(arguments: argparse.Namespace) -> Options:
    """A flag that the command does not have counts as not given."""
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Options)}
    given["class_names"] = arguments.class_names and read_class_names(arguments.class_names)
    return Options(**given)


@contextlib.contextmanager
def cleaning_up_when_stopped() -> Iterator[None]:
    """SIGTERM then leaves as an exception does, which removes the unfinished folder."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def recorded_command(words: Sequence[str], repository: Path) -> str:
    """With DIR for the repository, which names no path of its own, so that it can be moved."""
    shown = ["boxsieve"]
    for word in words:
        flag, equals, value = word.partition("=") if word.startswith("--out=") else ("", "", word)
        is_repository = Path(value) == repository and (flag or shown[-1] in ("--out", "attach"))
        shown.append(f"{flag}{equals}DIR" if is_repository else word)
    return shlex.join(shown)
