"""The one compiled function that Python calls. It takes only integers, which Numba dispatches fastest."""

from collections.abc import Callable

import numba

from boxsieve.core.table import JOB_RECORD
from boxsieve.cpu.compiler import cached_on_disk
from boxsieve.cpu.intrinsics import OPTIONS, pointer
from boxsieve.cpu.memory import ALIGNMENT
from boxsieve.cpu.pack import pack_every_box, pack_job
from boxsieve.cpu.protocol import DECODE, FOUND, PACK, SEARCH, WORKSPACE
from boxsieve.cpu.search import search_images


def execute(
    steps: int, table: int, rows: int, first: int, last: int, found: int, start: int, size: int, clock: int, by: int
) -> int:
    """Search the images from `first` to `last`, pack all, or both. Return the bytes of workspace used."""
    workspace = pointer(start, WORKSPACE)[0]
    workspace.top = workspace.peak = (start + 2 * ALIGNMENT - 1) & -ALIGNMENT
    workspace.end, workspace.clock, workspace.deadline = start + size, clock, by
    row = image = 0
    while row < rows:
        levels, results = pointer(table, JOB_RECORD) + row, pointer(found, FOUND) + image
        job = levels[0]
        if steps & SEARCH:
            search_images(levels, max(first - image, 0), min(last - image, job.images), results, workspace)
        if steps & PACK:
            pack_job(job, results)
        if steps & DECODE:
            pack_every_box(job, workspace)
        row, image = row + job.levels, image + job.images
    return workspace.peak - start


def compile_entry() -> Callable[..., int]:
    notice = "boxsieve is compiling its CPU engine, which can take a minute."
    return cached_on_disk(execute, numba.int64(*[numba.int64] * 10), notice=notice, **OPTIONS)
