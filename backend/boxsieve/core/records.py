"""Records: named tuples whose annotations also give their layout in memory, which is that of a C struct.

A field is a `bool`, an `int` or `IntEnum` (32 bits), a `float` (32 bits), one of the aliases below, another record, or
`Annotated[tuple[SomeRecord, ...], length]`.
"""

import functools
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import numpy as np

Int64 = Annotated[int, "i64"]
InputAddress = Annotated[int, "const void*"]
OutputAddress = Annotated[int, "void*"]

_SCALARS: dict[Any, tuple[str, str]] = {
    bool: ("?", "bool"),
    int: ("i4", "int"),
    float: ("f4", "float"),
    **{alias: ("i8", get_args(alias)[1]) for alias in (Int64, InputAddress, OutputAddress)},
}


class Member(NamedTuple):
    """One field of a record."""

    name: str
    kind: Any  # its annotation, or that of an array's items
    length: int | None  # of an array

    @property
    def is_enum(self) -> bool:
        return self.kind not in _SCALARS and issubclass(self.kind, IntEnum)

    @property
    def is_record(self) -> bool:
        return self.kind not in _SCALARS and not self.is_enum

    @property
    def c_type(self) -> str:
        return _SCALARS[self.kind][1] if self.kind in _SCALARS else self.kind.__name__

    @property
    def item_dtype(self) -> np.dtype:
        return dtype_of(self.kind) if self.is_record else np.dtype(_SCALARS[int if self.is_enum else self.kind][0])


def members(record: type) -> list[Member]:
    found = []
    for name, kind in record.__annotations__.items():
        if kind not in _SCALARS and get_origin(kind) is Annotated:
            items, length = get_args(kind)
            found.append(Member(name, get_args(items)[0], length))
        else:
            found.append(Member(name, kind, None))
    return found


@functools.cache
def dtype_of(record: type) -> np.dtype:
    fields = [(each.name, each.item_dtype, (each.length,) if each.length else ()) for each in members(record)]
    return np.dtype(fields, align=True)


def offset_of(record: type, name: str) -> int:
    return int(dtype_of(record).fields[name][1])  # type: ignore[index]


def offsets_of(record: type, kind: Any) -> list[int]:
    """Return the byte offset of every field of this kind, at any depth."""
    offsets: list[int] = []
    for member in members(record):
        within = [0] if member.kind == kind else offsets_of(member.kind, kind) if member.is_record else []
        for index in range(member.length or 1):
            start = offset_of(record, member.name) + index * member.item_dtype.itemsize
            offsets += [start + offset for offset in within]
    return offsets


def packed(records: Iterable[tuple[Any, ...]]) -> bytes:
    """Return the records' bytes, end to end. NumPy would take several times as long."""
    return b"".join([_packer(type(record)).pack(*_scalars(record)) for record in records])


def _scalars(record: tuple[Any, ...]) -> list[Any]:
    values = list(record)
    for index, is_array, is_flat in _nested(type(record)):
        if is_array:
            values[index : index + 1] = [x for item in record[index] for x in (item if is_flat else _scalars(item))]
        else:
            values[index : index + 1] = record[index] if is_flat else _scalars(record[index])
    return values


@functools.cache
def _nested(record: type) -> list[tuple[int, bool, bool]]:
    """For each field of records, from the last: its index, whether it is an array, and whether they nest no further."""
    found = [(index, x) for index, x in enumerate(members(record)) if x.is_record]
    return [(index, x.length is not None, not _nested(x.kind)) for index, x in reversed(found)]


@functools.cache
def _packer(record: type) -> struct.Struct:
    codes, end, dtype = "", 0, dtype_of(record)
    for member in members(record):
        item, start = member.item_dtype, offset_of(record, member.name)
        code = _packer(member.kind).format if member.is_record else item.char
        codes += "x" * (start - end) + code * (member.length or 1)
        end = start + dtype[member.name].itemsize
    return struct.Struct(codes + "x" * (dtype.itemsize - end))
