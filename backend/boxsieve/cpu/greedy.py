"""Greedy or Fast NMS over one level: all groups in one order, so that it can stop at the image's limit.

A chunk of candidates is first compared with the boxes kept before it, which removes most. The few that remain
are then settled one by one. Under Fast NMS a suppressed candidate joins the kept boxes too, but is no survivor.
"""

import numpy as np
from numba import int64

from boxsieve.core.job import Grouping, Method
from boxsieve.cpu.chains import CURSOR
from boxsieve.cpu.chunk import CHUNK, Image, decode_chunk, image_info, new_chunk, prefetch_boxes, slot
from boxsieve.cpu.compare import not_suppressed, not_suppressed_within
from boxsieve.cpu.compiler import compiled
from boxsieve.cpu.deadline import check_deadline
from boxsieve.cpu.grid import MOST_CELLS
from boxsieve.cpu.groups import Groups, find_groups, group_of, new_groups
from boxsieve.cpu.intrinsics import Pointer, lowest_bit, out_of_line
from boxsieve.cpu.kept import keep
from boxsieve.cpu.keys import indexing, key_class, key_row, key_score
from boxsieve.cpu.memory import Record, take, take_zeros
from boxsieve.cpu.metric import Geometry, geometry
from boxsieve.cpu.overlap import ROTATED_FIELDS
from boxsieve.cpu.survivors import record_survivor


@compiled
def _keep_all(candidates: int, boxes: Pointer, groups: Groups, shape: Geometry, workspace: Record) -> None:
    out_of_line()
    while candidates:
        index = lowest_bit(candidates)
        candidates &= candidates - 1
        keep(group_of(groups, index)[0], slot(boxes, ROTATED_FIELDS, index), shape, workspace)


@compiled
def suppress_greedily(
    job: Record, image: Image, keys: Pointer, count: int, survivors: Pointer, workspace: Record
) -> int:
    """Visit sorted keys, write the survivors in that order, and return how many there are."""
    out_of_line()
    rule, layout, shape, info = job.suppress, indexing(job), geometry(job), image_info(job.decode, image.number)
    suppressing, by_class = rule.method != Method.NONE, rule.grouping == Grouping.CLASS
    groups, chunk = new_groups(job, count, workspace), new_chunk(workspace)
    cursors = take(workspace, CHUNK * MOST_CELLS, CURSOR)
    class_counts, class_limit = take_zeros(workspace, job.level.classes, np.int32), job.class_limit
    bound, if_fast = rule.bound, -int64(rule.method == Method.FAST)
    image_limit, found, fullest_class = job.image_limit, 0, 0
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
            standing = not_suppressed(remaining, chunk.boxes, groups, cursors, bound, shape, workspace)
        while remaining := remaining & (standing | if_fast):
            adapts = suppressing and rule.eta < 1 and bound > 0.5
            settled = remaining & -remaining if adapts else remaining
            remaining &= ~settled
            if suppressing:
                standing = not_suppressed_within(settled, standing, if_fast, chunk.boxes, groups, bound, shape)
            left = settled & standing
            while left:
                index = lowest_bit(left)
                left &= left - 1
                class_count = class_counts[chunk.classes[index]]
                if class_count < class_limit:
                    record_survivor(survivors + found, chunk, index, key_score(keys[first + index]), first + index)
                    class_counts[chunk.classes[index]] = class_count + 1
                    found, fullest_class = found + 1, max(fullest_class, class_count + 1)
                    if found == image_limit:
                        return found
            if suppressing and (remaining or first + size < count):
                _keep_all(settled & (standing | if_fast), chunk.boxes, groups, shape, workspace)
            if adapts:  # the lower bound applies to every kept box, not only this one
                bound *= rule.eta
                standing = not_suppressed(remaining, chunk.boxes, groups, cursors, bound, shape, workspace)
    return found
