"""Soft-NMS, class by class, with Caffe2's order among equal scores.

A class's candidates stay in place, in row order. One that is picked or dropped gets a NaN score.
"""

import math
from typing import NamedTuple

import numpy as np

from boxsieve.core.job import Method, Shape
from boxsieve.cpu.arithmetic import exp, maximum
from boxsieve.cpu.chunk import CHUNK, Image, decode_chunk, image_info, new_chunk, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.deadline import check_deadline
from boxsieve.cpu.intrinsics import WIDTH, Pointer, bits, is_nan, lowest_bit, negative, splat, where
from boxsieve.cpu.keys import INDEX_MASK, indexing, key_class, key_row, key_score, sort_keys
from boxsieve.cpu.memory import Record, lanes_at, take
from boxsieve.cpu.metric import ALL_LANES, geometry, overlap_with_kept
from boxsieve.cpu.overlap import ROTATED_FIELDS, UPRIGHT_FIELDS
from boxsieve.cpu.survivors import SURVIVOR, record_survivor


class Pool(NamedTuple):
    """The candidates of one class."""

    boxes: Pointer
    fields: int
    scores: Pointer
    records: Pointer
    size: int  # a whole number of blocks


@inlined
def _copy_box(target: Pointer, source: Pointer, fields: int) -> None:
    for field in range(fields):
        target[field * WIDTH] = source[field * WIDTH]


@compiled
def _load_pool(job: Record, image: Image, keys: Pointer, count: int, workspace: Record) -> Pool:
    layout, info, chunk = indexing(job), image_info(job.decode, image.number), new_chunk(workspace)
    fields = UPRIGHT_FIELDS if job.decode.box_shape == Shape.UPRIGHT else ROTATED_FIELDS
    size = (count + WIDTH - 1) & -WIDTH
    boxes, scores = take(workspace, size * fields, np.float32), take(workspace, size, np.float32)
    records = take(workspace, size, SURVIVOR)
    for first in range(0, count, CHUNK):
        length = min(CHUNK, count - first)
        for index in range(length):
            key = keys[first + index]
            chunk.rows[index], chunk.classes[index] = key_row(key, layout), key_class(key, layout)
        valid = decode_chunk(job, image, info, chunk, length)
        for index in range(min(CHUNK, size - first)):
            place = first + index
            _copy_box(slot(boxes, fields, place), slot(chunk.boxes, ROTATED_FIELDS, index), fields)
            scores[place] = math.nan
            if valid >> index & 1:
                scores[place] = key_score(keys[place])
                record_survivor(records + place, chunk, index, scores[place], place)
    return Pool(boxes, fields, scores, records, size)


@inlined
def _first_best(pool: Pool, front: int, spare: Pointer) -> int:
    """The front candidate is alive, so there is one."""
    highest = splat(pool.scores[front])
    for first in range(front & -WIDTH, pool.size, WIDTH):
        highest = maximum(lanes_at(pool.scores + first)[0], highest)
    lanes_at(spare)[0] = highest
    best = spare[0]
    for lane in range(WIDTH):
        best = max(best, spare[lane])
    first = front & -WIDTH
    while not bits(lanes_at(pool.scores + first)[0] == best):
        first += WIDTH
    return first + lowest_bit(bits(lanes_at(pool.scores + first)[0] == best))


@inlined
def _decay(job: Record, pool: Pool, front: int, pick: Pointer) -> None:
    rule, shape = job.suppress, geometry(job)
    for first in range(front & -WIDTH, pool.size, WIDTH):
        scores = lanes_at(pool.scores + first)[0]
        if bits(is_nan(scores)) == ALL_LANES:
            continue
        overlap = overlap_with_kept(lanes_at(pool.boxes + first * pool.fields), pick, np.float32(-math.inf), shape)
        if rule.method == Method.SOFT_LINEAR:
            scores = where(overlap > rule.bound, scores * (1.0 - overlap), scores)
        elif bits(overlap == 0.0) != ALL_LANES:
            scores *= exp(negative(overlap * overlap) / rule.sigma)
        lanes_at(pool.scores + first)[0] = where(scores >= rule.min_score, scores, math.nan)


@compiled
def _pick_from_class(job: Record, pool: Pool, survivors: Pointer, workspace: Record) -> int:
    pick, spare = take(workspace, pool.fields * WIDTH, np.float32), take(workspace, WIDTH, np.float32)
    front = found = 0
    # Scores that are not negative only fall, so later picks cannot displace these from the image's best.
    while found < job.image_limit or job.select.floor < 0:
        while front < pool.size and math.isnan(pool.scores[front]):
            front += 1
        if front == pool.size:
            break
        check_deadline(workspace)
        best = _first_best(pool, front, spare)
        survivors[found] = pool.records[best]
        survivors[found].score = pool.scores[best]
        found += 1
        _copy_box(pick, slot(pool.boxes, pool.fields, best), pool.fields)
        _copy_box(slot(pool.boxes, pool.fields, best), slot(pool.boxes, pool.fields, front), pool.fields)
        pool.records[best], pool.scores[best] = pool.records[front], pool.scores[front]
        pool.scores[front] = math.nan
        _decay(job, pool, front, pick)
    return found


@compiled
def suppress_softly(job: Record, image: Image, keys: Pointer, count: int, survivors: Pointer, workspace: Record) -> int:
    """Write the picks by class, then in pick order, with their decayed scores. Return how many there are."""
    layout, by_index = indexing(job), take(workspace, count, np.int64)
    for index in range(count):
        by_index[index] = (keys[index] & INDEX_MASK) << 31 | index  # class, row, then where the key lies
    sort_keys(by_index, count, workspace)
    start = found = 0
    while start < count:
        class_, stop, mark = key_class(by_index[start] >> 31, layout), start + 1, workspace.top
        while stop < count and key_class(by_index[stop] >> 31, layout) == class_:
            stop += 1
        members = take(workspace, stop - start, np.int64)
        for index in range(stop - start):
            members[index] = keys[by_index[start + index] & 0x7FFFFFFF]
        pool = _load_pool(job, image, members, stop - start, workspace)
        found += _pick_from_class(job, pool, survivors + found, workspace)
        start, workspace.top = stop, mark
    return found
