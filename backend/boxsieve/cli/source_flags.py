"""The flags of `boxsieve export` that describe an ONNX file."""

import argparse
from pathlib import Path
from typing import get_args

from boxsieve.cli import flags
from boxsieve.detectors.options import PRESETS, YOLO_GREY, BoxFormat, BoxUnits, ScoreFormat


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    sizes = "for tensorrt and a dynamic input: the sizes that NAME_tensor takes (default: only --size)"
    add_pixel_flags(parser).add_argument("--size-range", type=flags.size, nargs=2, metavar=("MIN", "MAX"), help=sizes)


def add_pixel_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    about = "How photos become its input, where the file does not say. A value is (pixel - mean) / std."
    group = parser.add_argument_group("an ONNX file's input", about)
    add = group.add_argument
    presets = "yolo: letterbox, RGB, 0 to 1; yolox: top left, BGR, 0 to 255; imagenet: stretched, RGB, its mean and std"
    add("--preprocess", choices=PRESETS, help=f"{presets}. Each flag below overrules one part")
    add("--resize", choices=("letterbox", "pad", "stretch"), help="centred, top left, or out of shape")
    add("--pad-value", type=flags.count, metavar="V", help=f"grey around the photo, 0 to 255 (default: {YOLO_GREY})")
    add("--channel-order", choices=("rgb", "bgr"))
    add("--pixel-range", type=int, choices=(1, 255), help="the value of white")
    add("--mean", type=float, nargs=3, metavar="M", help="in the input's channel order (default: 0 0 0)")
    add("--std", type=float, nargs=3, metavar="S", help="in the input's channel order (default: 1 1 1)")
    return group


def add_head_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("an ONNX file's outputs", "Export asks for those that it needs.").add_argument
    add("--layout", metavar="NAME", help="the family of the head: yolo, yolo-objectness, yolox, rows or boxes-scores")
    add("--num-classes", type=flags.positive, metavar="C", help="where the file names no classes, or the wrong ones")
    add("--extra-channels", type=flags.count, metavar="E", help="mask or keypoint channels after a YOLO head's classes")
    add("--boxes-output", metavar="NAME", help="which of two outputs holds the boxes")
    add("--box-format", choices=get_args(BoxFormat), help="corners, corners with y first, or centre and size")
    add("--box-units", choices=get_args(BoxUnits), help="the input's pixels (the default), or fractions of its size")
    add("--score-format", choices=get_args(ScoreFormat), help="logits get a sigmoid, softmax a softmax")
    add("--background-class", type=flags.count, metavar="ID", help="a column of the scores that is never detected")
    add("--use-output", action="append", metavar="NAME", help="an output that holds the detections; may be repeated")
    add("--head", type=Path, metavar="FILE.py", help="your own decode(outputs), which is appended to the graph")
    add("--no-nms", action="store_const", const=True, help="only threshold, sort and limit")
    add("--classes", type=flags.count, nargs="+", metavar="ID", help="keep only these classes")
    add("--agnostic", action="store_const", const=True, help="let boxes of different classes suppress each other")
    add("--multi-label", action="store_const", const=True, help="let one box be detected as several classes")
