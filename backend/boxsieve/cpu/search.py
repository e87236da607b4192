"""Each image through select, suppress and limit."""

from numba import int64

from boxsieve.core.job import Method
from boxsieve.cpu.chunk import Image
from boxsieve.cpu.compiler import inlined, pasted
from boxsieve.cpu.greedy import suppress_greedily
from boxsieve.cpu.intrinsics import Pointer, address_of
from boxsieve.cpu.keys import INDEX_MASK, keys_by_class, sort_keys
from boxsieve.cpu.memory import Record, take
from boxsieve.cpu.select import select
from boxsieve.cpu.soft import suppress_softly
from boxsieve.cpu.survivors import SURVIVOR, best_survivors, grouped_by_class
from boxsieve.cpu.views import read_integer


@inlined
def _rows(job: Record, number: int, first_row: int) -> int:
    counts, left = job.select.row_counts, job.level.rows - first_row
    return min(max(read_integer(counts, number * counts.image_stride), 0), left) if counts.address else left


@inlined
def _is_soft(job: Record) -> bool:
    return job.suppress.method == Method.SOFT_LINEAR or job.suppress.method == Method.SOFT_GAUSSIAN


@inlined
def _goes_class_by_class(job: Record, candidates: int) -> bool:
    """One group at a time is faster, and possible if the output is by class and the image's limit cannot cut it."""
    return job.pack.by_class and job.image_limit >= min(candidates, int64(job.level.classes) * job.class_limit)


@pasted
def _search_level(job: Record, image: Image, workspace: Record) -> tuple[Pointer, int, int]:
    keys, selected = select(job, image, workspace)
    candidates = min(selected, job.select.top_k)
    if _is_soft(job):
        survivors = take(workspace, candidates, SURVIVOR)
        return survivors, suppress_softly(job, image, keys, candidates, survivors, workspace), candidates
    if job.select.in_row_order:
        for index in range(selected):
            keys[index] &= INDEX_MASK
    sort_keys(keys, selected, workspace)
    if job.level.classes > 1 and _goes_class_by_class(job, candidates):
        keys = keys_by_class(job, keys, candidates, workspace)
    survivors = take(workspace, min(candidates, job.image_limit), SURVIVOR)
    return survivors, suppress_greedily(job, image, keys, candidates, survivors, workspace), candidates


@inlined
def _move(target: Pointer, source: Pointer, count: int) -> None:
    """The two may overlap if `target` is the lower."""
    for index in range(count):
        target[index] = source[index]


@pasted
def _search_image(levels: Pointer, number: int, first_row: int, found: Record, workspace: Record) -> None:
    """Leave the image's survivors, in output order, as the only new thing in the workspace."""
    job, mark = levels[0], workspace.top
    result, count, found.candidates = take(workspace, 0, SURVIVOR), 0, 0
    for level in range(job.levels if job.image_limit else 0):
        image = Image(number, first_row, _rows(levels[level], number, first_row))
        survivors, more, candidates = _search_level(levels[level], image, workspace)
        _move(result + count, survivors, more)
        count += more
        found.candidates += candidates
        workspace.top = mark
        take(workspace, count, SURVIVOR)
    if job.levels > 1 or _is_soft(job):
        limit = min(count, job.image_limit)
        _move(result, best_survivors(result, count, limit, job.pack.by_class, workspace), limit)
        count = limit
    elif job.pack.by_class and not _goes_class_by_class(job, found.candidates):
        _move(result, grouped_by_class(result, count, int64(job.level.classes), workspace), count)
    workspace.top = mark
    found.survivors, found.count = address_of(take(workspace, count, SURVIVOR)), count


@pasted
def search_images(levels: Pointer, start: int, stop: int, found: Pointer, workspace: Record) -> None:
    job, first_row = levels[0], int64(0)
    for number in range(0 if job.select.rows_end_to_end else start, stop):
        if number >= start:
            _search_image(levels, number, first_row, found[number], workspace)
        if job.select.rows_end_to_end:
            first_row += _rows(job, number, first_row)
