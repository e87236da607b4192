"""Greedy NMS over one level: all groups in one score order, so that it can stop at the image's limit."""

import numpy as np
from numba import int64

from boxsieve.core.job import Grouping, Method
from boxsieve.core.operand import DType
from boxsieve.cpu.chunk import CHUNK, Image, decode_chunk, image_info, new_chunk, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.kept import GROUP, geometry, is_suppressed, keep, new_group
from boxsieve.cpu.keys import indexing, key_class, key_row, key_score
from boxsieve.cpu.memory import Pointer, Record, bit_length, lowest_bit, pointer, reinterpret, take, take_zeros
from boxsieve.cpu.overlap import ROTATED_FIELDS
from boxsieve.cpu.survivors import record_survivor
from boxsieve.cpu.views import read_float, read_integer, row_offset

_HASH_FACTOR = 0x9E3779B97F4A7C15


@inlined
def _label(rule: Record, image: Image, row: int) -> int:
    offset = row_offset(rule.labels, image.number, row)
    if rule.truncate_labels or rule.labels.dtype >= DType.INT32:
        return read_integer(rule.labels, offset)
    return int64(reinterpret(read_float(rule.labels, offset) + np.float32(0), np.int32))


@inlined
def _label_slot(label: int, labels: Pointer, groups: Pointer, slot_bits: int) -> int:
    """Find the label's place in an open-addressed table that is never more than half full."""
    place = int64(np.uint64(label) * np.uint64(_HASH_FACTOR) >> np.uint64(64 - slot_bits))
    while groups[place] and labels[place] != label:
        place = (place + 1) & ((1 << slot_bits) - 1)
    labels[place] = label
    return place


@compiled
def suppress_greedily(
    job: Record, image: Image, keys: Pointer, count: int, survivors: Pointer, workspace: Record
) -> int:
    """Visit sorted keys, write the survivors in that order, and return how many there are."""
    rule, layout, shape, info = job.suppress, indexing(job), geometry(job), image_info(job.decode, image.number)
    by_class, by_label = rule.grouping == Grouping.CLASS, rule.grouping == Grouping.LABEL
    suppressing, image_limit, class_limit = rule.method == Method.GREEDY, job.image_limit, job.class_limit
    slot_bits = bit_length(count) + 1
    groups = take_zeros(workspace, 1 << slot_bits if by_label else job.level.classes, np.int64)
    labels = take(workspace, 1 << slot_bits if by_label else 0, np.int64)
    class_counts, chunk = take_zeros(workspace, job.level.classes, np.int32), new_chunk(workspace)
    bound, eta, found = rule.bound, rule.eta, 0
    for first in range(0, count, CHUNK):
        size = min(CHUNK, count - first)
        for index in range(size):
            key = keys[first + index]
            chunk.rows[index], chunk.classes[index] = key_row(key, layout), key_class(key, layout)
        remaining = decode_chunk(job, image, info, chunk, size)
        while remaining:
            index = lowest_bit(remaining)
            remaining &= remaining - 1
            class_ = int64(chunk.classes[index])
            class_is_full = class_counts[class_] >= class_limit
            if class_is_full and by_class:
                continue
            if suppressing:
                place = class_ if by_class else 0
                if by_label:
                    place = _label_slot(_label(rule, image, chunk.rows[index]), labels, groups, slot_bits)
                if not groups[place]:
                    groups[place] = new_group(bound, workspace)
                group, box = pointer(groups[place], GROUP)[0], slot(chunk.boxes, ROTATED_FIELDS, index)
                if is_suppressed(group, box, bound, shape):
                    continue
                keep(group, box, shape, workspace)
                if eta < 1 and bound > 0.5:
                    bound *= eta
            if not class_is_full:
                record_survivor(survivors + found, chunk, index, key_score(keys[first + index]), first + index)
                class_counts[class_] += 1
                found += 1
                if found == image_limit:
                    return found
    return found
