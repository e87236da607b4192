"""The flags of `boxsieve export` for an ONNX file's input."""

import argparse

from boxsieve.cli import flags


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("an ONNX file's input", "A value is (pixel - mean) / std.").add_argument
    sizes = "for tensorrt and a dynamic input: the sizes that NAME_tensor takes (default: only --size)"
    add("--size-range", type=flags.size, nargs=2, metavar=("MIN", "MAX"), help=sizes)
    add("--resize", choices=("letterbox", "pad", "stretch"), help="centred (the default), top left, or out of shape")
    add("--pad-value", type=flags.count, metavar="V", help="grey around the photo, 0 to 255 (default: 114)")
    add("--channel-order", choices=("rgb", "bgr"), help="default: rgb")
    add("--pixel-range", type=int, choices=(1, 255), help="the value of white (default: 1, or 255 for uint8)")
    add("--mean", type=float, nargs=3, metavar="M", help="in the input's channel order (default: 0 0 0)")
    add("--std", type=float, nargs=3, metavar="S", help="in the input's channel order (default: 1 1 1)")
