"""Errors that a user can act on. Bad arguments raise plain `ValueError` or `TypeError`."""

import importlib
from types import ModuleType


class BoxsieveError(RuntimeError):
    """A failure whose one-line message names the cause. The command line prints it without a traceback."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BoxsieveError(
            f"{error.name} is not installed: add boxsieve's '{extra}' extra, e.g. pip install '.[{extra}]' in a clone"
        ) from error
