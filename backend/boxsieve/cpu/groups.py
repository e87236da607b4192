"""Which group each candidate belongs to."""

from typing import NamedTuple

import numpy as np
from numba import int64

from boxsieve.core.job import Grouping
from boxsieve.core.operand import DType
from boxsieve.cpu.chunk import CHUNK, Chunk, Image
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import Pointer, bit_length, bits_equal, out_of_line, pointer, reinterpret
from boxsieve.cpu.kept import FIRST_GRID, GROUP, new_group
from boxsieve.cpu.memory import Record, take, take_zeros
from boxsieve.cpu.overlap import UPRIGHT_FIELDS
from boxsieve.cpu.views import read_float, read_integer, row_offset

_HASH_FACTOR = 0x9E3779B97F4A7C15


class Groups(NamedTuple):
    """A group's place is its class, or where its label lies in `labels`."""

    places: Pointer  # of the chunk's candidates
    cells: Pointer  # room for their columns, lines and buckets in a grid
    lists: Pointer  # room for the lists that they search
    roots: Pointer  # and for those lists' trees
    swept: Pointer  # room for the kept boxes of a small group
    addresses: Pointer  # by place; 0 until a candidate needs the group
    labels: Pointer
    label_bits: int


@inlined
def new_groups(job: Record, candidates: int, workspace: Record) -> Groups:
    label_bits = bit_length(candidates) + 1
    labels = 1 << label_bits if job.suppress.grouping == Grouping.LABEL else 0
    places, addresses = take(workspace, CHUNK, np.int32), take_zeros(workspace, labels + job.level.classes, np.int64)
    swept = take(workspace, FIRST_GRID * UPRIGHT_FIELDS, np.float32)
    cells = take(workspace, 3 * CHUNK, np.float32)
    lists, roots = take(workspace, CHUNK, np.int64), take(workspace, CHUNK, np.int64)
    return Groups(places, cells, lists, roots, swept, addresses, take(workspace, labels, np.int64), label_bits)


@inlined
def _label(rule: Record, image: Image, row: int) -> int:
    offset = row_offset(rule.labels, image.number, row)
    if rule.truncate_labels or rule.labels.dtype >= DType.INT32:
        return read_integer(rule.labels, offset)
    return int64(reinterpret(read_float(rule.labels, offset) + np.float32(0), np.int32))


@inlined
def _label_place(label: int, groups: Groups) -> int:
    """Labels are any integers, so they have an open-addressed table that is never more than half full."""
    place = int64(np.uint64(label) * np.uint64(_HASH_FACTOR) >> np.uint64(64 - groups.label_bits))
    while groups.addresses[place] and groups.labels[place] != label:
        place = (place + 1) & ((1 << groups.label_bits) - 1)
    groups.labels[place] = label
    return place


@inlined
def _open_group(job: Record, groups: Groups, place: int, workspace: Record) -> None:
    if not groups.addresses[place]:
        groups.addresses[place] = new_group(job.suppress.bound, workspace)


@compiled
def find_groups(job: Record, image: Image, chunk: Chunk, size: int, groups: Groups, workspace: Record) -> None:
    out_of_line()
    by_class, places = job.suppress.grouping == Grouping.CLASS, groups.places
    if job.suppress.grouping == Grouping.LABEL:
        for index in range(size):
            places[index] = _label_place(_label(job.suppress, image, chunk.rows[index]), groups)
            _open_group(job, groups, places[index], workspace)
        return
    for index in range(size):
        places[index] = chunk.classes[index] * by_class
    for index in range(1 if bits_equal(places, places[0]) == -1 else size):
        _open_group(job, groups, places[index], workspace)


@inlined
def group_of(groups: Groups, candidate: int) -> Pointer:
    return pointer(groups.addresses[groups.places[candidate]], GROUP)
