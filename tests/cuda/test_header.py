"""Python's records and the kernels' structs come from one declaration."""

import shutil
import subprocess
from enum import IntEnum
from typing import Annotated, NamedTuple

import numpy as np

from boxsieve.core.records import InputAddress, Int64, dtype_of, offsets_of, packed
from boxsieve.cuda import declarations, header, schedule
from boxsieve.cuda.compiler import KERNELS
from tests.emulator.build import HERE


class Colour(IntEnum):
    RED = 3


class Inner(NamedTuple):
    flag: bool
    address: InputAddress
    colour: Colour


class Outer(NamedTuple):
    flag: bool
    large: Int64
    ratio: float
    pair: Annotated[tuple[Inner, ...], 2]
    last: bool


def assert_cpp_agrees(records, folder, include, claims=()):
    """Have the compiler compare each field's place, size and kind with NumPy's."""
    claims = list(claims)
    for kind in header.types_in(records):
        name = kind.__name__
        if issubclass(kind, IntEnum):
            claims += [f"int({name}::{member.name}) == {member.value}" for member in kind]
            continue
        for field, (dtype, offset) in dtype_of(kind).fields.items():
            claims.append(f"offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {dtype.itemsize}")
            claims.append(f"std::is_floating_point_v<decltype({name}::{field})> == {int(dtype == np.float32)}")
    source = "".join([f'#include "{include}"\n', *[f"static_assert({claim});\n" for claim in claims]])
    command = ["g++", "-std=c++17", "-fsyntax-only", "-include", HERE / "cuda_on_host.h", "-D__shared__=static"]
    subprocess.run([*command, f"-I{folder}", "-xc++", "-"], input=source, text=True, check=True)


def test_the_committed_header_is_current():
    assert header.HEADER.read_text() == header.header_text(), "run `python -m boxsieve.cuda.header`"


def test_the_kernels_lay_out_every_record_as_numpy_does():
    unpadded = [f"std::has_unique_object_representations_v<{name}>" for name in ("ImageState", "Group", "Segment")]
    assert_cpp_agrees(header.RECORDS, KERNELS, "work.cuh", unpadded)


def test_a_new_record_needs_only_its_declaration(monkeypatch, tmp_path):
    monkeypatch.setattr(header, "RECORDS", (Outer,))
    (tmp_path / "new.cuh").write_text(header.header_text())
    shutil.copy(KERNELS / "block.cuh", tmp_path)
    assert_cpp_agrees([Outer], tmp_path, "new.cuh")
    assert offsets_of(Outer, InputAddress) == [32, 56]


def test_packed_records_read_back_by_name():
    record = Outer(last=True, pair=(Inner(False, 5, Colour.RED), Inner(True, 6, 0)), ratio=0.5, large=2**40, flag=False)
    read = np.frombuffer(packed([record, record._replace(ratio=1e300)]), dtype_of(Outer))
    assert (read["ratio"].tolist(), read["large"][1], read["flag"][1], read["last"][1]) == ([0.5, np.inf], 2**40, 0, 1)
    assert read["pair"].tolist() == [list(record.pair)] * 2


def test_the_table_could_triple_within_a_kernels_argument():
    assert 3 * declarations.INLINE_TABLE_BYTES < 3 * schedule.SET_UP.size <= declarations.MAX_ARGUMENT_BYTES
