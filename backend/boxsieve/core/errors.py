"""Errors that a user can act on. Any other exception is a bug."""

import importlib
from types import ModuleType


class BoxsieveError(RuntimeError):
    """A failure whose one-line message names the cause. The command line prints it without a traceback."""


class RefusalError(Exception):
    """Input that a check turned down. A server blames the client for these, and itself for every other exception.

    `argument` names the argument or tensor at fault, and is None where no single one is.
    """

    def __init__(self, argument: str | None, reason: str | None = None) -> None:
        if reason is None:  # pickle and torch's workers make an error again from its message alone
            argument, reason = None, str(argument)
        super().__init__(reason if argument is None else f"{argument}: {reason}")
        self.argument, self.reason = argument, reason


class BadValueError(RefusalError, ValueError):
    pass


class BadTypeError(RefusalError, TypeError):
    pass


class ConfigError(ValueError):
    """A model's config that cannot be served. It is raised at load."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BoxsieveError(
            f"{error.name} is not installed: add boxsieve's '{extra}' extra, e.g. pip install '.[{extra}]' in a clone"
        ) from error


def check_limit(argument: str, subject: str, count: int, unit: str, name: str, limit: int) -> None:
    if count > limit:
        raise BadValueError(argument, f"{subject} {count:,} {unit}, over this model's limit_{name} of {limit:,}")
