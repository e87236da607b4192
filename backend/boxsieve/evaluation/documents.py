"""Checking a JSON or YAML document against its schema."""

import reprlib
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

_Schema = TypeVar("_Schema", bound=BaseModel)


def validated(schema: type[_Schema], document: Any) -> _Schema:
    """Raise a `ValueError` of one line that names the first wrong value, as in `annotations[7].bbox[2]`."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [each for each in first["loc"] if each not in ("int", "str")]  # those name a member of a union
        place = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in keys).removeprefix(".")
        given = "" if first["type"] == "missing" else f", got {reprlib.repr(first['input'])}"
        raise ValueError(f"{place}: {first['msg'].lower()}{given}") from error
