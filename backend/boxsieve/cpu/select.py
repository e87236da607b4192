"""Select: one pass over the scores, in the order they lie in memory, gives the candidates' keys."""

from typing import NamedTuple

import numpy as np
from numba import int64

from boxsieve.core.operand import DType
from boxsieve.cpu.chunk import Image
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Pointer,
    address_of,
    bits,
    bits_at_least,
    lowest_bit,
    out_of_line,
    pointer,
    prefetch,
    reinterpret,
)
from boxsieve.cpu.keys import INDEX_MASK, indexing, key_class, key_row, key_score, make_key, sort_keys
from boxsieve.cpu.memory import Record, lanes_at, reserve, take
from boxsieve.cpu.views import half_to_float, read_float, read_integer, row_offset

_WORD = np.dtype([("hits", "i8"), ("scores", "i8"), ("weight", "f4"), ("position", "i4")], align=True)  # of 64 scores
_WORDS = 64  # one bit each in an int64
_PREFETCH_DISTANCE = 1024  # scores
_SAMPLES = 1024
_SAMPLE_STEP = 0x9E3779B1  # the golden ratio, which no row length resonates with


class Lines(NamedTuple):
    """An image's scores as `runs` lines of `length` adjacent float32 values."""

    first: Pointer
    runs: int
    length: int
    stride: int
    are_rows: bool  # or classes
    weighted: bool  # each line has yet to be multiplied by its row's weight


@inlined
def _row_weight(job: Record, image: Image, row: int) -> np.float32:
    weights = job.select.row_weights
    return read_float(weights, row_offset(weights, image.number, row))


@inlined
def _convert(view: Record, start: int, step: int, target: Pointer, length: int) -> None:
    if view.dtype == DType.FLOAT16 and step == 1:  # common enough for a loop that vectorises
        halves = pointer(view.address, np.uint16) + start
        for index in range(length):
            target[index] = half_to_float(int64(halves[index]))
    else:
        for index in range(length):
            target[index] = read_float(view, start + index * step)


@compiled
def _score_lines(job: Record, image: Image, workspace: Record) -> Lines:
    """Use the scores where they lie if they have such runs, else a converted copy."""
    view, classes, weighted = job.level.scores, int64(job.level.classes), job.select.row_weights.address != 0
    start = row_offset(view, image.number, image.first_row)
    are_rows = classes > 1 and (image.rows == 1 or abs(view.class_stride) <= abs(view.row_stride))
    count, length = (image.rows, classes) if are_rows else (classes, image.rows)
    stride, step = (view.row_stride, view.class_stride) if are_rows else (view.class_stride, view.row_stride)
    if view.dtype == DType.FLOAT32 and step == 1 and (are_rows or not weighted):
        return Lines(pointer(view.address, np.float32) + start, count, length, int64(stride), are_rows, weighted)
    copy = take(workspace, count * length, np.float32)
    for line in range(count):
        target = copy + line * length
        _convert(view, start + line * stride, int64(step), target, length)
        if weighted and not are_rows:
            for row in range(length):
                target[row] *= _row_weight(job, image, row)
    return Lines(copy, count, length, length, are_rows, weighted and are_rows)


@inlined
def _last_hits(scores: Pointer, length: int, weight: np.float32, floor: np.float32) -> int:
    """As `bits_at_least`, for fewer than 64 scores."""
    hits = index = 0
    while index + WIDTH <= length:
        hits |= bits(lanes_at(scores + index)[0] * weight >= floor) << index
        index += WIDTH
    while index < length:
        hits |= int64(scores[index] * weight >= floor) << index
        index += 1
    return hits


@compiled
def _write_hits(words: Pointer, unfinished: int, keys: Pointer, count: int, workspace: Record) -> int:
    """Take one hit from each word in turn. A loop over one word's hits would end on a mispredicted branch."""
    out_of_line()
    ahead = pointer(words[_WORDS - 1].scores, np.float32) + _PREFETCH_DISTANCE  # keeps memory busy meanwhile
    while unfinished:
        reserve(workspace, address_of(keys + (count + _WORDS)))
        this_turn, unfinished = unfinished, 0
        while this_turn:
            index = lowest_bit(this_turn)
            this_turn &= this_turn - 1
            word = words[index]
            bit, later_hits = lowest_bit(word.hits), word.hits & (word.hits - 1)
            score = pointer(word.scores, np.float32)[bit] * word.weight
            keys[count] = int64(reinterpret(score, np.int32)) << 32 | word.position + bit
            word.hits = later_hits
            unfinished |= int64(later_hits != 0) << index
            count += 1
            prefetch(ahead)
            ahead = ahead + 16
    return count


@compiled
def _scan(job: Record, image: Image, lines: Lines, floor: np.float32, words: Pointer, workspace: Record) -> int:
    """For each score that passes, write its bits above its position among the lines."""
    out_of_line()
    keys, count, filled, with_hits = pointer(workspace.top, np.int64), 0, 0, 0
    joined = lines.stride == lines.length and not lines.weighted
    runs, length = (1, lines.runs * lines.length) if joined else (lines.runs, lines.length)
    for line in range(runs):
        weight = _row_weight(job, image, line) if lines.weighted else np.float32(1)
        for start in range(0, length, 64):
            scores, word = lines.first + (line * lines.stride + start), words[filled]
            for cache_line in range(4):  # the hardware's own prefetch stops at every page
                prefetch(scores + (_PREFETCH_DISTANCE + 16 * cache_line))
            if start + 64 > length:
                hits = _last_hits(scores, length - start, weight, floor)
            elif lines.weighted:
                hits = bits_at_least(scores, weight, floor)
            else:  # a constant weight compiles to no multiplication
                hits = bits_at_least(scores, np.float32(1), floor)
            word.hits, word.scores, word.weight, word.position = hits, address_of(scores), weight, line * length + start
            with_hits |= int64(hits != 0) << filled
            filled += 1
            if filled == _WORDS:
                count, filled, with_hits = _write_hits(words, with_hits, keys, count, workspace), 0, 0
    return _write_hits(words, with_hits, keys, count, workspace)


@inlined
def _make_keys(job: Record, lines: Lines, keys: Pointer, count: int) -> None:
    layout, reciprocal = indexing(job), 1.0 / lines.length
    line_shift = layout.row_shift if lines.are_rows else layout.class_shift
    within_shift = layout.class_shift if lines.are_rows else layout.row_shift
    for index in range(count):
        position = keys[index] & INDEX_MASK
        line = int64(np.int32((np.int32(position) + 0.5) * reciprocal))
        score = reinterpret(np.int32(keys[index] >> 32), np.float32)
        keys[index] = make_key(score, line << line_shift | (position - line * lines.length) << within_shift)


@inlined
def _without_skipped_class(job: Record, keys: Pointer, count: int) -> int:
    layout, kept = indexing(job), 0
    class_bits, skipped = layout.class_mask << layout.class_shift, job.select.skipped_class << layout.class_shift
    for index in range(count):
        key = keys[kept] = keys[index]
        kept += key & class_bits != skipped
    return kept


@inlined
def _best_of_each_row(job: Record, image: Image, keys: Pointer, count: int, workspace: Record) -> int:
    """A row's best class passes the lowest floor if any does, so only the candidates need a look."""
    layout, best, kept = indexing(job), keys + count, 0
    reserve(workspace, address_of(best + image.rows))
    for index in range(count):
        best[key_row(keys[index], layout)] = keys[index]
    for index in range(count):
        row = key_row(keys[index], layout)
        best[row] = min(best[row], keys[index])
    for index in range(count):
        key = keys[kept] = keys[index]
        kept += best[key_row(key, layout)] == key
    return kept


@inlined
def _floor_of_label(job: Record, image: Image, row: int) -> int:
    labels, last = job.suppress.labels, int64(job.select.label_count) - 1
    label = read_integer(labels, row_offset(labels, image.number, row))
    return label if 0 <= label < last else last


@inlined
def _apply_floors_and_gate(job: Record, image: Image, keys: Pointer, count: int) -> int:
    layout, floors, gate, kept = indexing(job), job.select.class_floors, job.select.row_gate, 0
    for index in range(count):
        key, passes = keys[index], True
        if floors.address:
            place = int64(key_class(key, layout))
            if job.select.label_count:
                place = _floor_of_label(job, image, key_row(key, layout))
            passes = key_score(key) >= read_float(floors, place * floors.class_stride)
        if gate.address:
            passes &= read_float(gate, row_offset(gate, image.number, key_row(key, layout))) >= 0
        keys[kept] = key
        kept += passes
    return kept


@compiled
def _candidates(job: Record, image: Image, lines: Lines, floor: np.float32, workspace: Record) -> int:
    """Write their keys at the top of the workspace, without taking it."""
    out_of_line()
    words = take(workspace, _WORDS, _WORD)
    keys = pointer(workspace.top, np.int64)
    count = _scan(job, image, lines, floor, words, workspace)
    _make_keys(job, lines, keys, count)
    if job.select.skipped_class >= 0:
        count = _without_skipped_class(job, keys, count)
    if job.select.best_class_only:
        count = _best_of_each_row(job, image, keys, count, workspace)
    if job.select.class_floors.address or job.select.row_gate.address:
        count = _apply_floors_and_gate(job, image, keys, count)
    return count


@compiled
def _likely_cut(lines: Lines, wanted: int, workspace: Record) -> np.float32:
    """Estimate, from a sample, a score that rather more than `wanted` pairs reach."""
    mark, pairs = workspace.top, lines.runs * lines.length
    samples = take(workspace, _SAMPLES, np.int64)
    for index in range(_SAMPLES):
        position = ((index * _SAMPLE_STEP) & INDEX_MASK) * pairs >> 32
        line, within = divmod(np.uint32(position), np.uint32(lines.length))
        samples[index] = make_key(lines.first[int64(line) * lines.stride + int64(within)], index)
    sort_keys(samples, int64(_SAMPLES), workspace)
    expected = wanted * _SAMPLES / pairs
    workspace.top = mark
    return key_score(samples[int(expected + 3 * expected**0.5) + 3])


@compiled
def select(job: Record, image: Image, workspace: Record) -> tuple[Pointer, int]:
    """Return unsorted keys that include the `top_k` best candidates."""
    top_k, floor, pairs = int64(job.select.top_k), job.select.floor, image.rows * job.level.classes
    if pairs == 0:
        return take(workspace, 0, np.int64), 0
    lines, count = _score_lines(job, image, workspace), -1
    if 2 * top_k < (image.rows if job.select.best_class_only else pairs) and pairs > 4 * _SAMPLES:
        cut = _likely_cut(lines, top_k, workspace)
        if cut > floor:
            count = _candidates(job, image, lines, cut, workspace)
    if count < top_k:
        count = _candidates(job, image, lines, floor, workspace)
    return take(workspace, count, np.int64), count
