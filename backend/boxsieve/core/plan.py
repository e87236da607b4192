"""A job compiled to table rows. It depends on shapes and parameters, not on addresses, so it is reused."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.core.job import Job, Layout, Level, Method, output_shapes
from boxsieve.core.operand import ITEM_SIZES, NeedsCopy, View, constant
from boxsieve.core.rules import IouTest, to_float32
from boxsieve.core.table import COLUMN, LEVEL, MAX_COLUMNS, MAX_PAIRS, PACK, ROW, VIEW

_write_address = struct.Struct("q").pack_into
_write_count = struct.Struct("i").pack_into
_NO_VIEW = (0, 0, 0, 0, 0, 0)
_NO_COLUMN = (0, 0, 0, 0, 0, 0, 0)


def _field_offset(dtype: Any, name: str) -> int:
    return int(dtype.fields[name][1])


_STAGES = ("level", "select", "decode", "suppress", "pack")
_VIEW_POSITIONS = [
    _field_offset(ROW, stage) + _field_offset(ROW[stage], name)
    for stage in _STAGES
    for name in ROW[stage].names or ()
    if ROW[stage][name] == VIEW
]
_ROW_COUNT = _field_offset(ROW, "level") + _field_offset(LEVEL, "rows")
_FIRST_COLUMN = _field_offset(ROW, "pack") + _field_offset(PACK, "columns")


class Plan:
    """`rows` is the job's part of the table, with no addresses in it yet."""

    def __init__(self, job: Job, layout: Layout, array_count: int) -> None:
        self.job, self.layout = job, layout
        self.pairs = sum(level.rows * level.classes for level in job.levels)  # at most, per image
        _check_size("boxes times classes per image", max(self.pairs, *(level.rows for level in job.levels)))
        _check_size("output rows per image", layout.capacity)
        _check_size("images", job.images)
        self.constants: list[np.ndarray] = []  # they follow the call's own arrays in `bind_inputs`
        self.cache: dict[object, Any] = {}  # what a space or an engine derives from the plan and keeps
        self.shapes = output_shapes(layout, job.images)
        self.dtypes = [output.dtype for output in layout.outputs]
        self._array_count = array_count
        self._inputs: list[tuple[int, int, int]] = []  # byte position, which array, byte offset
        self._outputs: list[tuple[int, int, int]] = []
        self.rows = np.array([self._row(index, level) for index, level in enumerate(job.levels)], ROW)
        self._bytes = self.rows.tobytes()

    def bind_inputs(self, addresses: Sequence[int], rows: int | None = None) -> bytearray:
        """`rows` lowers the row count of a job with one level and one image. The plan's other sizes are bounds."""
        table = bytearray(self._bytes)
        if rows is not None:
            _write_count(table, _ROW_COUNT, rows)
        for position, source, offset in self._inputs:
            _write_address(table, position, addresses[source] + offset)
        return table

    def bind_outputs(self, table: bytearray, addresses: Sequence[int]) -> None:
        for position, source, offset in self._outputs:
            _write_address(table, position, addresses[source] + offset)

    def _row(self, index: int, level: Level) -> tuple[object, ...]:
        job, layout, view = self.job, self.layout, self._view
        rules, select, decode, suppress = job.rules, job.select, job.decode, job.suppress
        self._start = index * ROW.itemsize
        self._positions = iter(_VIEW_POSITIONS)  # views are visited below in the order of `ROW`
        floor, class_floors = _floors(job, level.classes)
        pixel = float(rules.plus_one)
        disabled = rules.zero_iou_disables and to_float32(suppress.iou_threshold) <= 0
        bound = rules.iou_bound(suppress.iou_threshold)
        lowest_bound = min(bound, 0.5 * suppress.eta) if suppress.eta < 1 else bound
        return (
            (
                *map(view, (level.scores, level.boxes, level.anchors, level.variances)),
                *(index, level.rows, level.classes, level.grid_width, *level.grid_stride),
            ),
            (
                *map(view, (class_floors, select.row_weights, select.row_gate, select.row_counts)),
                *(floor, select.skipped_class, _top_k(job, level)),
                *(select.best_class_only, select.in_row_order, select.rows_end_to_end, rules.ties_by_class),
            ),
            (
                *(view(decode.image_info), *decode.weights),
                -math.inf if decode.min_size is None else decode.min_size,
                *(decode.angle_to_degrees, *(decode.angle_bounds or (-math.inf, math.inf)), decode.clip_angle),
                *(pixel, decode.shape, decode.coding, decode.clip, decode.rescale, rules.order_corners),
            ),
            (
                *(view(suppress.labels), bound, job.metric.skip_bound(lowest_bound)),
                *(0.0 if rules.gaps_are_disjoint else -pixel, suppress.eta, suppress.sigma, suppress.min_score),
                *(Method.NONE if disabled else suppress.method, job.metric, suppress.grouping),
                *(rules.iou_test is IouTest.NOT_AT_MOST, rules.truncate_labels),
            ),
            (
                *map(view, (layout.extras, job.output_transform, job.output_size)),
                *self._columns(),
                *(layout.capacity, layout.placement, layout.by_class, layout.placeholder),
                *(job.clip_to_unit, rules.takes_logits),
            ),
            job.images,
            len(job.levels),
            _at_most(job.limit.per_image, min(layout.capacity, sum(_top_k(job, each) for each in job.levels))),
            _at_most(job.limit.per_class, level.rows),
        )

    def _view(self, view: View | None) -> tuple[int, ...]:
        position = next(self._positions)
        if view is None:
            return _NO_VIEW
        operand = view.operand
        if max(map(abs, view[2:])) >= 2**31:
            raise NeedsCopy
        source = operand.source
        if isinstance(source, np.ndarray):
            self.constants.append(source)
            source = self._array_count + len(self.constants) - 1
        self._inputs.append((self._start + position, source, operand.offset * ITEM_SIZES[operand.dtype]))
        return (0, *view[1:], operand.dtype)

    def _columns(self) -> tuple[list[tuple[int, ...]], int]:
        columns: list[tuple[int, ...]] = []
        for index, output in enumerate(self.layout.outputs):
            row_stride, skipped = sum(column.width for column in output.columns), 0
            for field, width, shift in output.columns:
                position = self._start + _FIRST_COLUMN + len(columns) * COLUMN.itemsize
                self._outputs.append((position, index, skipped * ITEM_SIZES[output.dtype]))
                columns.append((0, field, output.dtype, row_stride, width, shift, output.fill))
                skipped += width
        return columns + [_NO_COLUMN] * (MAX_COLUMNS - len(columns)), len(columns)


def _check_size(what: str, size: int) -> None:
    if size > MAX_PAIRS:
        raise BadValueError(what, f"expected at most {MAX_PAIRS:,}, got {size:,}")


def _at_most(limit: int | None, bound: int) -> int:
    return bound if limit is None else min(limit, bound)


def _top_k(job: Job, level: Level) -> int:
    classes = min(level.classes, 1) if job.select.best_class_only else level.classes
    return _at_most(job.select.top_k, level.rows * classes)


def _floors(job: Job, classes: int) -> tuple[float, View | None]:
    """Return the lowest floor, and one per class if they differ."""
    threshold, enabled = job.select.threshold, job.select.enabled_classes
    if isinstance(threshold, tuple):
        floors = [job.rules.score_floor(each) for each in threshold]
    elif enabled is None:
        return job.rules.score_floor(threshold), None
    else:
        floors = [job.rules.score_floor(threshold)] * classes
    if enabled is not None:
        wanted = set(enabled)
        floors = [floor if index in wanted else math.nan for index, floor in enumerate(floors)]
    lowest = min((floor for floor in floors if not math.isnan(floor)), default=math.nan)
    return lowest, constant("class floors", floors).view("c")
