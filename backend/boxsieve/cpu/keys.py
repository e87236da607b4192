"""A candidate as one int64 that sorts best first: its score above, and its tie-break index below."""

from typing import NamedTuple

import numpy as np
from numba import int64

from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import Pointer, bit_length, out_of_line, reinterpret
from boxsieve.cpu.memory import Record, take, take_zeros

INDEX_MASK = 0xFFFFFFFF
_SHORT_RUN = 24
_MAX_DIGIT_BITS = 11


class Indexing(NamedTuple):
    """Where the row and the class lie in the tie-break index."""

    row_shift: int
    row_mask: int
    class_shift: int
    class_mask: int


@inlined
def indexing(job: Record) -> Indexing:
    row_bits, class_bits = bit_length(max(job.level.rows - 1, 0)), bit_length(max(job.level.classes - 1, 0))
    by_class = job.select.ties_by_class
    return Indexing(
        0 if by_class else class_bits, (1 << row_bits) - 1, row_bits if by_class else 0, (1 << class_bits) - 1
    )


@inlined
def key_row(key: int, layout: Indexing) -> int:
    return (key >> layout.row_shift) & layout.row_mask


@inlined
def key_class(key: int, layout: Indexing) -> int:
    return (key >> layout.class_shift) & layout.class_mask


@inlined
def _flip(value: int) -> int:
    """Map float bits to an integer that falls as the float rises, and back."""
    return ~(value ^ ((value >> 31) & 0x7FFFFFFF))


@inlined
def make_key(score: np.float32, index: int) -> int:
    positive_zero = score + np.float32(0)  # -0 and 0 are a tie
    return _flip(int64(reinterpret(positive_zero, np.int32))) << 32 | index


@inlined
def key_score(key: int) -> np.float32:
    ascending = ~(key >> 32)
    return reinterpret(np.int32(~_flip(ascending)), np.float32)


@inlined
def _digits(key: int, lowest: int, shift: int) -> int:
    return int64(np.uint64(key - lowest) >> np.uint64(shift))


@inlined
def _sort_by_leading_bits(keys: Pointer, count: int, workspace: Record) -> tuple[int, int]:
    """Two radix passes over the highest bits in which keys differ. Return the lowest key and the bits left over."""
    lowest = highest = keys[0]
    for index in range(count):
        lowest, highest = min(lowest, keys[index]), max(highest, keys[index])
    digit_bits = min(bit_length(count) // 2 + 3, _MAX_DIGIT_BITS)
    shift, bins = max(bit_length(highest - lowest) - 2 * digit_bits, 0), 1 << digit_bits
    mark = workspace.top
    spare, low_starts = take(workspace, count, np.int64), take_zeros(workspace, 2 * bins, np.int32)
    high_starts = low_starts + bins
    for index in range(count):
        digits = _digits(keys[index], lowest, shift)
        low_starts[digits & (bins - 1)] += 1
        high_starts[digits >> digit_bits] += 1
    low_total = high_total = 0
    for digit in range(bins):
        low_starts[digit], low_total = low_total, low_total + low_starts[digit]
        high_starts[digit], high_total = high_total, high_total + high_starts[digit]
    for index in range(count):
        key = keys[index]
        digit = _digits(key, lowest, shift) & (bins - 1)
        place = low_starts[digit]
        spare[place], low_starts[digit] = key, place + 1
    for index in range(count):
        key = spare[index]
        digit = _digits(key, lowest, shift) >> digit_bits
        place = high_starts[digit]
        keys[place], high_starts[digit] = key, place + 1
    workspace.top = mark
    return lowest, shift


@compiled
def keys_by_class(job: Record, keys: Pointer, count: int, workspace: Record) -> Pointer:
    """Return the keys by ascending class, each class in its present order."""
    out_of_line()
    layout, starts = indexing(job), take_zeros(workspace, job.level.classes + 1, np.int32)
    grouped = take(workspace, count, np.int64)
    for index in range(count):
        starts[key_class(keys[index], layout) + 1] += 1
    for class_ in range(job.level.classes):
        starts[class_ + 1] += starts[class_]
    for index in range(count):
        key = keys[index]
        place = starts[key_class(key, layout)]
        grouped[place], starts[key_class(key, layout)] = key, place + 1
    return grouped


@compiled
def sort_keys(keys: Pointer, count: int, workspace: Record) -> None:
    """Sort distinct keys. After the radix passes few are out of place, and insertion finishes cheaply."""
    if count < 2:
        return
    lowest, shift = _sort_by_leading_bits(keys, count, workspace) if count > _SHORT_RUN else (0, 0)
    index = 1
    while index < count:
        key, place = keys[index], index
        index += 1
        if keys[place - 1] <= key:
            continue
        while place > 0 and keys[place - 1] > key:
            keys[place] = keys[place - 1]
            place -= 1
        keys[place] = key
        if index - place > _SHORT_RUN:  # many keys share their leading bits: sort that run by the bits after them
            digits = _digits(key, lowest, shift)
            while place > 0 and _digits(keys[place - 1], lowest, shift) == digits:
                place -= 1
            while index < count and _digits(keys[index], lowest, shift) == digits:
                index += 1
            sort_keys(keys + place, index - place, workspace)
