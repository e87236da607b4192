"""The entry point. Each command is a module with `configure(parser)` and `run(arguments) -> exit status`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from boxsieve import __version__
from boxsieve.cli.flags import report
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.stream_address import without_secrets

COMMANDS = {
    "demo": "export a detector, start Triton, and detect and draw objects in photos",
    "export": "write a Triton model repository for a detector",
    "attach": "run a second network, such as a classifier, on each detection of an exported detector",
    "models": "list the revisions of a repository's detectors",
    "rollback": "make an earlier revision of a detector current",
    "build": "build the TensorRT plans of an export, for this machine",
    "serve": "run Triton in the foreground",
    "detect": "send photos, videos or a live stream to a running server",
    "eval": "score a running model on labelled photos, in COCO's AP",
    "profile": "measure an export's throughput and latency on your photos, and see where the time goes",
    "check": "show devices and versions, and compare the GPU's results with the CPU's",
    "bench": "time the operators and the server beside their peers",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    def without_passwords(message: str) -> str:
        """An error may quote a camera's URL that was given in the wrong place."""
        for word in words:
            message = message.replace(word, without_secrets(word))
        return message

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(without_passwords(message))

    parser = Parser(prog="boxsieve", description="Export, serve and call object detectors on NVIDIA Triton.")
    parser.add_argument("--version", action="version", version=f"boxsieve {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # only the chosen command is imported
            module = importlib.import_module(f"boxsieve.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run, words=words)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except (BoxsieveError, OSError) as error:
        report(without_passwords(f"boxsieve: {error}"))
        return 1
    except KeyboardInterrupt:
        return 130
