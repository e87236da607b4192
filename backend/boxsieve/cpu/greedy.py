"""Greedy or Fast NMS over one level: all groups in one order, so that it can stop at the image's limit.

A chunk of candidates is first compared with the boxes kept before it, which removes most. The few that remain
are then settled one by one. Under Fast NMS a suppressed candidate joins the kept boxes too, but is no survivor.
"""

import numpy as np
from numba import int64

from boxsieve.core.job import Grouping, Method
from boxsieve.cpu.chunk import CHUNK, Image, decode_chunk, image_info, new_chunk, prefetch_boxes, slot
from boxsieve.cpu.compare import not_suppressed, suppressed_by
from boxsieve.cpu.compiler import compiled
from boxsieve.cpu.deadline import check_deadline
from boxsieve.cpu.groups import find_groups, group_of, new_groups
from boxsieve.cpu.intrinsics import Pointer, bits_equal, lowest_bit, out_of_line
from boxsieve.cpu.kept import CURSOR, MOST_CURSORS, keep
from boxsieve.cpu.keys import indexing, key_class, key_row, key_score
from boxsieve.cpu.memory import Record, take, take_zeros
from boxsieve.cpu.metric import geometry
from boxsieve.cpu.overlap import ROTATED_FIELDS
from boxsieve.cpu.survivors import record_survivor


@compiled
def suppress_greedily(
    job: Record, image: Image, keys: Pointer, count: int, survivors: Pointer, workspace: Record
) -> int:
    """Visit sorted keys, write the survivors in that order, and return how many there are."""
    out_of_line()
    rule, layout, shape, info = job.suppress, indexing(job), geometry(job), image_info(job.decode, image.number)
    suppressing, by_class = rule.method != Method.NONE, rule.grouping == Grouping.CLASS
    groups, chunk = new_groups(job, count, workspace), new_chunk(workspace)
    cursors = take(workspace, CHUNK * MOST_CURSORS, CURSOR)
    class_counts, class_limit = take_zeros(workspace, job.level.classes, np.int32), job.class_limit
    bound, found, fullest_class, if_fast = rule.bound, 0, 0, -int64(rule.method == Method.FAST)
    for first in range(0, count, CHUNK):
        check_deadline(workspace)
        size, closed = min(CHUNK, count - first), 0
        for index in range(size):
            key = keys[first + index]
            chunk.rows[index], chunk.classes[index] = key_row(key, layout), key_class(key, layout)
        if by_class and fullest_class >= class_limit:
            for index in range(size):
                closed |= int64(class_counts[chunk.classes[index]] >= class_limit) << index
        standing = remaining = decode_chunk(job, image, info, chunk, size) & ~closed
        prefetch_boxes(job, image, keys + (first + size), min(CHUNK, count - first - size))
        if suppressing:
            find_groups(job, image, chunk, size, groups, workspace)
            standing = not_suppressed(remaining, chunk.boxes, groups, cursors, bound, shape)
        place, members = -1, 0
        while remaining := remaining & (standing | if_fast):
            index = lowest_bit(remaining)
            remaining &= remaining - 1
            if standing >> index & 1 and class_counts[chunk.classes[index]] < class_limit:
                record_survivor(survivors + found, chunk, index, key_score(keys[first + index]), first + index)
                class_counts[chunk.classes[index]] += 1
                found, fullest_class = found + 1, max(fullest_class, class_counts[chunk.classes[index]])
                if found == job.image_limit:
                    return found
            if suppressing:
                box = slot(chunk.boxes, ROTATED_FIELDS, index)
                keep(group_of(groups, index)[0], box, shape, workspace)
                if rule.eta < 1 and bound > 0.5:  # the lower bound applies to every kept box, not only this one
                    bound *= rule.eta
                    standing = not_suppressed(remaining, chunk.boxes, groups, cursors, bound, shape)
                else:
                    if groups.places[index] != place:
                        place, members = int64(groups.places[index]), bits_equal(groups.places, groups.places[index])
                    standing &= ~suppressed_by(box, standing & remaining & members, chunk.boxes, bound, shape)
    return found
