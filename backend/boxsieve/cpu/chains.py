"""A chain is a linked list of blocks of boxes: the address of the newest, plus how many of its lanes are in use."""

import numpy as np

from boxsieve.cpu.compiler import inlined
from boxsieve.cpu.intrinsics import WIDTH, Pointer, address_of, pointer, prefetch, splat
from boxsieve.cpu.memory import Record, lanes_at, take
from boxsieve.cpu.overlap import ROTATED_FIELDS, UPRIGHT_FIELDS

# A candidate's place in a chain that it is scanning.
CURSOR = np.dtype([("block", "i8"), ("box", "i8"), ("candidate", "i8")], align=True)
_USED = 15
_OLDER, _LENGTH = -1, -2  # the integers before a block


@inlined
def chain_parts(chain: int) -> tuple[int, int]:
    """Return the newest block and how many of its lanes are in use."""
    return chain & ~_USED, chain & _USED


@inlined
def older_block(block: int) -> int:
    return pointer(block, np.int64)[_OLDER]


@inlined
def fills_blocks(chain: int, blocks: int) -> bool:
    block, used = chain_parts(chain)
    return used == WIDTH and pointer(block, np.int64)[_LENGTH] == blocks


@inlined
def append(chain: int, box: Pointer, rotated: bool, workspace: Record) -> int:
    fields, (block, used) = ROTATED_FIELDS if rotated else UPRIGHT_FIELDS, chain_parts(chain)
    if 0 < used < WIDTH:
        target = pointer(block, np.float32) + used
        for field in range(UPRIGHT_FIELDS):
            target[field * WIDTH] = box[field * WIDTH]
        for field in range(UPRIGHT_FIELDS, fields):
            target[field * WIDTH] = box[field * WIDTH]
        return chain + 1
    fresh = lanes_at(take(workspace, (fields + 1) * WIDTH, np.float32)) + 1
    header = pointer(fresh, np.int64)
    header[_OLDER], header[_LENGTH] = block, pointer(block, np.int64)[_LENGTH] + 1 if block else 1
    for field in range(fields):
        fresh[field] = splat(box[field * WIDTH])  # unused lanes repeat the first, so they need no mask
    return address_of(fresh) + 1


@inlined
def open_cursor(cursors: Pointer, count: int, chain: Pointer, box: Pointer, candidate: int) -> int:
    """Note where a chain lies, for `start_cursor` to read. Return the new count."""
    cursor = cursors[count]
    cursor.block, cursor.box, cursor.candidate = address_of(chain), address_of(box), candidate
    return count + 1


@inlined
def start_cursor(cursor: Record) -> bool:
    """Go to the chain's newest block, if it has one. As a step of its own, the cache misses of a large grid overlap."""
    block = cursor.block = chain_parts(pointer(cursor.block, np.int64)[0])[0]
    for cache_line in range(3):
        prefetch(pointer(block, np.float32) + 16 * cache_line)
    return block != 0
