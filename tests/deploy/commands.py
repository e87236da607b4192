"""Reading a container's command with boxsieve's own parser."""

import argparse
import importlib


def parse(words):
    program, command, *rest = words
    assert program == "boxsieve"
    parser = argparse.ArgumentParser()
    importlib.import_module(f"boxsieve.cli.{command}").configure(parser)
    return parser.parse_args(rest)
