"""What Python and the kernels both know, beside `core/table.py`.

`python -m boxsieve.cuda.header` writes every constant and record of this file for the kernels.
"""

from enum import IntEnum
from typing import NamedTuple

from boxsieve.core.records import Int64, dtype_of
from boxsieve.core.table import JobRecord

STRIP = 256  # ranks on each side of a square of the wide route's mask
WAVE = 64 * STRIP  # ranks that the wide route settles per pair of launches
SCAN_BLOCKS = 4  # the blocks that test one strip against earlier waves
SELECT_TILE = 2048  # scores per block
SELECT_ROWS = 32  # rows per block, with `best_class_only`
PACK_TILE = 512  # output rows per block
MAX_AXES = 64  # of an array that is copied
GATHER_PIECES = 128  # per launch

SET_UP_THREADS = 256
SELECT_THREADS = 256
NARROW_THREADS = 256
SORT_THREADS = 1024
SETTLE_THREADS = 512
SOFT_THREADS = 256
DECODE_THREADS = 256
COPY_THREADS = 256
NORMALIZE_THREADS = 256
MASK_THREADS = 128

# The sizes of the structs of `kernels/work.cuh`, which does not compile with others.
KEY_BYTES, BOX_BYTES, RANKED_BYTES, PICK_BYTES = 8, 48, 80, 8
IMAGE_BYTES, SEGMENT_BYTES, GROUP_BYTES = 48, 48, 120


class Route(IntEnum):
    NARROW = 0  # one block sorts and suppresses a group
    WIDE = 1  # the whole GPU does
    SOFT = 2


class LevelBuffers(NamedTuple):
    """A level's arrays, as byte offsets within its plan's scratch memory, and how they divide among its groups."""

    keys: Int64
    kept: Int64
    ranked: Int64
    masks: Int64
    class_counts: Int64
    picks: Int64
    route: Route
    groups: int  # per image
    first_group: int
    keys_per_row: int
    kept_slots: int  # per group, as are the next three
    ranked_slots: int
    mask_squares: int
    counted_classes: int
    limit: int
    first_tie: int
    split: bool  # a group per class
    # These are of the whole plan, so they are known only after its last level.
    survivor_slots: int = 0  # per image
    survivors: Int64 = 0
    ranks: Int64 = 0


class Origin(NamedTuple):
    """Where a job starts, among the jobs of a call."""

    scratch: Int64
    first_group: int
    first_segment: int
    first_image: int


class ImageCounts(NamedTuple):
    """Atomic counters, which the host reads."""

    survivors: int
    selected: int


TABLE_PARTS = (JobRecord, LevelBuffers, Origin)  # a call's table has one array of each, all of one length
INLINE_RECORDS = 9  # a table up to this length travels as a kernel argument, which a CUDA graph records
INLINE_TABLE_BYTES = INLINE_RECORDS * sum(dtype_of(part).itemsize for part in TABLE_PARTS)
MAX_ARGUMENT_BYTES = 32764  # CUDA's limit since 12.1, on Volta and newer
