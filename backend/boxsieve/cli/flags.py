"""What the commands share: printing, and argument types."""

import argparse
import re
import sys
from typing import Any

from boxsieve.core.text_files import escaped


class Once(argparse.Action):
    """For a flag that a user may take to be repeatable. argparse would silently keep the last."""

    def __call__(self, parser: argparse.ArgumentParser, given: Any, value: Any, flag: str | None = None) -> None:
        if (first := getattr(given, self.dest)) not in (None, value):
            parser.error(printable(f"{flag} takes one value, got {first} and {value}: run the command once for each"))
        setattr(given, self.dest, value)


def report(message: str) -> None:
    """Progress goes to standard error, which leaves standard output to results."""
    print("\n".join(map(escaped, message.split("\n"))), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """The terminal may lack a label's letters or obey its controls, and a file's name need not be text at all."""
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(map(escaped, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)


def size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH or one side, such as 480x640 or 640, got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text}")
    return value


def count(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError(f"expected 0 or more, got {text}")
    return value


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return value


def add_nms_flags(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("NMS", description)
    group.add_argument("--score-threshold", type=fraction, metavar="T", help="drop boxes that score less")
    group.add_argument("--iou-threshold", type=fraction, metavar="T", help="suppress boxes that overlap more")
    group.add_argument("--max-detections", type=positive, metavar="N", help="keep the best N of a photo")
