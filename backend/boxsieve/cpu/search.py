"""One image through select, suppress and limit."""

from numba import int64

from boxsieve.core.job import Method
from boxsieve.cpu.chunk import Image
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.greedy import suppress_greedily
from boxsieve.cpu.keys import INDEX_MASK, keys_by_class, sort_keys
from boxsieve.cpu.memory import Pointer, Record, address_of, take
from boxsieve.cpu.select import select
from boxsieve.cpu.soft import suppress_softly
from boxsieve.cpu.survivors import SURVIVOR, best_survivors, grouped_by_class
from boxsieve.cpu.views import read_integer


@inlined
def _locate(job: Record, number: int) -> Image:
    counts, first_row, rows = job.select.row_counts, 0, int64(job.level.rows)
    if counts.address:
        for earlier in range(0 if job.select.rows_end_to_end else number, number + 1):
            first_row += rows if job.select.rows_end_to_end and earlier else 0
            rows = min(max(read_integer(counts, earlier * counts.image_stride), 0), job.level.rows - first_row)
    return Image(number, first_row, rows)


@inlined
def _search_level(job: Record, number: int, workspace: Record) -> tuple[Pointer, int, int]:
    image = _locate(job, number)
    keys, selected = select(job, image, workspace)
    candidates = min(selected, job.select.top_k)
    if job.suppress.method >= Method.SOFT_LINEAR:
        survivors = take(workspace, candidates, SURVIVOR)
        return survivors, suppress_softly(job, image, keys, candidates, survivors, workspace), candidates
    if job.select.in_row_order:
        for index in range(selected):
            keys[index] &= INDEX_MASK
    sort_keys(keys, selected, workspace)
    if job.pack.by_class and job.image_limit >= min(candidates, int64(job.level.classes) * job.class_limit):
        keys = keys_by_class(job, keys, candidates, workspace)  # nothing ends early, and one group at a time is faster
    survivors = take(workspace, min(candidates, job.image_limit), SURVIVOR)
    return survivors, suppress_greedily(job, image, keys, candidates, survivors, workspace), candidates


@inlined
def _move(target: Pointer, source: Pointer, count: int) -> None:
    """The two may overlap if `target` is the lower."""
    for index in range(count):
        target[index] = source[index]


@compiled
def search_image(levels: Pointer, number: int, found: Record, workspace: Record) -> None:
    """Leave the image's survivors, in output order, as the only new thing in the workspace."""
    job, mark = levels[0], workspace.top
    result, count, found.candidates = take(workspace, 0, SURVIVOR), 0, 0
    for level in range(job.levels if job.image_limit else 0):
        survivors, more, candidates = _search_level(levels[level], number, workspace)
        _move(result + count, survivors, more)
        count += more
        found.candidates += candidates
        workspace.top = mark
        take(workspace, count, SURVIVOR)
    if job.levels > 1 or job.suppress.method >= Method.SOFT_LINEAR:
        limit = min(count, job.image_limit)
        _move(result, best_survivors(result, count, limit, job.pack.by_class, workspace), limit)
        count = limit
    elif job.pack.by_class:
        _move(result, grouped_by_class(result, count, int64(job.level.classes), workspace), count)
    workspace.top = mark
    found.survivors, found.count = address_of(take(workspace, count, SURVIVOR)), count
