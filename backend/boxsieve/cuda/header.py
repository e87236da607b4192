"""Writes `kernels/generated.cuh`: the Python side's constants, enums and records as C++.

The file is committed, so that each kernel compiles by itself with nvcc. A test holds it to this output.
"""

from collections.abc import Iterable

from boxsieve.core.records import dtype_of, members
from boxsieve.cuda import declarations
from boxsieve.cuda.compiler import KERNELS

HEADER = KERNELS / "generated.cuh"
RECORDS = (*declarations.TABLE_PARTS, declarations.ImageCounts)

_OPENING = """\
// Do not edit: `python -m boxsieve.cuda.header` writes this from core/table.py and cuda/declarations.py.
#pragma once

#include "block.cuh"
"""


def types_in(records: Iterable[type]) -> list[type]:
    """Return these records and every enum and record within them, each after those that it uses."""
    found: list[type] = []
    for record in records:
        for member in members(record):
            found += types_in([member.kind]) if member.is_record else [member.kind] * member.is_enum
        found.append(record)
    return list(dict.fromkeys(found))


def header_text() -> str:
    constants = [
        f"constexpr int {name} = {value};\n" for name, value in vars(declarations).items() if type(value) is int
    ]
    types = [_struct(kind) if issubclass(kind, tuple) else _enum(kind) for kind in types_in(RECORDS)]
    return "\n".join([_OPENING, "".join(constants), *types])


def _enum(enum: type) -> str:
    values = "".join(f"  {member.name} = {member.value},\n" for member in enum)  # type: ignore[attr-defined]
    return f"enum class {enum.__name__} : int {{\n{values}}};\n"


def _struct(record: type) -> str:
    name, size = record.__name__, dtype_of(record).itemsize
    fields = "".join(f"  {x.c_type} {x.name}{f'[{x.length}]' if x.length else ''};\n" for x in members(record))
    return f'struct {name} {{\n{fields}}};\nstatic_assert(sizeof({name}) == {size}, "its size in Python");\n'


if __name__ == "__main__":
    HEADER.write_text(header_text(), encoding="utf-8")
