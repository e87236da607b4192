"""The record of a survivor, and the limit and orders over a list of them."""

import numpy as np

from boxsieve.cpu.chunk import Chunk, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.decode import OUTPUT_FIELDS
from boxsieve.cpu.intrinsics import WIDTH, Pointer, pointer
from boxsieve.cpu.keys import INDEX_MASK, make_key, sort_keys
from boxsieve.cpu.memory import Record, take, take_zeros

# The box comes first, so that a pointer to a survivor is also one to its five floats.
SURVIVOR = np.dtype([("box", "f4", 5), ("score", "f4"), ("row", "i4"), ("class_", "i4"), ("rank", "i4")], align=True)


@inlined
def record_survivor(target: Pointer, chunk: Chunk, index: int, score: np.float32, rank: int) -> None:
    box, decoded = pointer(target, np.float32), slot(chunk.outputs, OUTPUT_FIELDS, index)
    for item in range(OUTPUT_FIELDS):
        box[item] = decoded[item * WIDTH]
    survivor = target[0]
    survivor.score, survivor.row, survivor.class_, survivor.rank = score, chunk.rows[index], chunk.classes[index], rank


@compiled
def best_survivors(survivors: Pointer, count: int, limit: int, keep_order: bool, workspace: Record) -> Pointer:
    """Return the best `limit`, by descending score or in their present order. Ties go to the earlier."""
    keys, best = take(workspace, count, np.int64), take(workspace, limit, SURVIVOR)
    for index in range(count):
        keys[index] = make_key(survivors[index].score, index)
    sort_keys(keys, count, workspace)
    if keep_order:
        for index in range(limit):
            keys[index] &= INDEX_MASK
        sort_keys(keys, limit, workspace)
    for index in range(limit):
        best[index] = survivors[keys[index] & INDEX_MASK]
    return best


@compiled
def grouped_by_class(survivors: Pointer, count: int, classes: int, workspace: Record) -> Pointer:
    starts, grouped = take_zeros(workspace, classes + 1, np.int32), take(workspace, count, SURVIVOR)
    for index in range(count):
        starts[survivors[index].class_ + 1] += 1
    for class_ in range(classes):
        starts[class_ + 1] += starts[class_]
    for index in range(count):
        class_ = survivors[index].class_
        grouped[starts[class_]] = survivors[index]
        starts[class_] += 1
    return grouped
