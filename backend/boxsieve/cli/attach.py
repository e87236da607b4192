"""`boxsieve attach`: a second network on each detection of an exported detector."""

import argparse
import shlex
from pathlib import Path
from typing import get_args

from boxsieve.cli import flags
from boxsieve.cli.export import add_keep_flag, cleaning_up_when_stopped, options_of, recorded_command
from boxsieve.cli.source_flags import add_pixel_flags
from boxsieve.core.errors import import_extra
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, ScoreFormat
from boxsieve.steps.canvas import Filter


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("repository", type=Path, metavar="DIR", help="a folder that export wrote")
    add("detector", metavar="NAME", help="the detector")
    add("network", type=Path, metavar="FILE.onnx", help="such as a classifier or an embedding")
    add("--as", dest="name", required=True, metavar="X", help="its result is detection_X; it replaces an earlier X")
    add("--for-classes", type=flags.count, nargs="+", action="extend", metavar="ID", help="default: all classes")
    add("--class-names", type=Path, metavar="FILE", help="of the network's own classes, for the client's labels")
    add("--margin", type=float, default=0.0, metavar="F", help="widen each side by this share of the box's size")
    add("--use-output", action="append", metavar="NAME", help="which of several outputs to serve")
    add("--score-format", choices=get_args(ScoreFormat), help="logits get a sigmoid, softmax a softmax")
    add("--max-batch-size", type=flags.positive, metavar="N", help=f"in crops (default: {DEFAULT_MAX_BATCH_SIZE})")
    add("--fp16", action="store_true", help="for tensorrt: run convolutions and matrix products in half precision")
    add("--no-build", action="store_true", help="for tensorrt: leave its plan to boxsieve build or DIR/build_plans.sh")
    add("--sample", type=Path, nargs="+", action="extend", metavar="PHOTO", help="to try it on (default: an astronaut)")
    add_keep_flag(parser)
    add = add_pixel_flags(parser).add_argument
    add("--size", type=flags.size, metavar="HxW", help="the height and width, where the input leaves them free")
    add("--filter", choices=get_args(Filter), help="OpenCV's (the default) or Pillow's bilinear, or OpenCV's cubic")


def run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments)
    attach = import_extra("boxsieve.detectors.attach", "onnx").attach
    with cleaning_up_when_stopped():
        revision = attach(
            arguments.repository,
            arguments.detector,
            arguments.network,
            arguments.name,
            options,
            for_classes=arguments.for_classes,
            margin=arguments.margin,
            fp16=arguments.fp16,
            build=not arguments.no_build,
            report=flags.report,
            samples=arguments.sample or (),
            keep=arguments.keep,
            command=recorded_command(arguments.words, arguments.repository),
        )
    print(f"Revision {revision} of {arguments.detector} has the output detection_{arguments.name}")
    if arguments.no_build:
        print(f"Next, on the machine with the GPU:\n  boxsieve build {shlex.quote(str(arguments.repository))}")
    return 0
