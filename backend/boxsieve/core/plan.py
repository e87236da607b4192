"""A job compiled to the table's records. It depends on shapes and parameters, not on addresses, so it is reused."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.core.job import MAX_COLUMNS, Job, Layout, Level, Method, Output, output_shapes
from boxsieve.core.job_checks import check_job
from boxsieve.core.operand import ITEM_SIZES, NeedsCopy, View, constant
from boxsieve.core.records import InputAddress, OutputAddress, offset_of, offsets_of, packed
from boxsieve.core.rules import IouTest, to_float32
from boxsieve.core.table import (
    JOB_RECORD,
    MAX_PAIRS,
    ColumnRecord,
    DecodeRecord,
    JobRecord,
    LevelRecord,
    PackRecord,
    SelectRecord,
    SuppressRecord,
    ViewRecord,
)

_write_address = struct.Struct("q").pack_into
_write_count = struct.Struct("i").pack_into
_NO_VIEW, _NO_COLUMN = ViewRecord(), ColumnRecord()
_INPUT_ADDRESSES, _OUTPUT_ADDRESSES = offsets_of(JobRecord, InputAddress), offsets_of(JobRecord, OutputAddress)
_ROW_COUNT = offset_of(JobRecord, "level") + offset_of(LevelRecord, "rows")

AddressTarget: TypeAlias = tuple[int, int]  # which array an address points into, and at which byte
Binding: TypeAlias = tuple[int, int, int]  # an address's byte position in the table, and its target


class Plan:
    """`records` is the job's part of the table. In place of an address, each holds a handle that stands for it."""

    def __init__(self, job: Job, layout: Layout, array_count: int) -> None:
        self.job, self.layout = job, layout
        self.pairs = sum(level.rows * level.classes for level in job.levels)  # at most, per image
        _check_size("boxes times classes per image", max([self.pairs, *(level.rows for level in job.levels)]))
        _check_size("output rows per image", layout.capacity)
        _check_size("images", job.images)
        check_job(job, layout)
        self.constants: list[np.ndarray] = []  # they follow the call's own arrays in `bind_inputs`
        self.cache: dict[object, Any] = {}  # what a space or an engine derives from the plan and keeps
        self.shapes = output_shapes(layout, job.images)
        self.dtypes = [output.dtype for output in layout.outputs]
        self._array_count = array_count
        self._targets: list[AddressTarget] = []
        columns, output_targets = _columns(layout.outputs)
        self.records = self._records(columns)
        self._bytes = bytearray(packed(self.records))
        self._inputs = self._take_bindings(_INPUT_ADDRESSES, self._targets)
        self._outputs = self._take_bindings(_OUTPUT_ADDRESSES, output_targets)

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

    def _records(self, columns: tuple[ColumnRecord, ...]) -> list[JobRecord]:
        job = self.job
        decode, suppress, pack = self._decode(), self._suppress(), self._pack(columns)
        candidates = sum(_top_k(job, level) for level in job.levels)
        return [
            JobRecord(
                level=self._level(number, level),
                select=self._select(level),
                decode=decode,
                suppress=suppress,
                pack=pack,
                images=job.images,
                levels=len(job.levels),
                image_limit=_at_most(job.limit.per_image, min(self.layout.capacity, candidates)),
                class_limit=_at_most(job.limit.per_class, level.rows),
            )
            for number, level in enumerate(job.levels)
        ]

    def _level(self, number: int, level: Level) -> LevelRecord:
        stride_x, stride_y = level.grid_stride
        return LevelRecord(
            scores=self._view(level.scores),
            boxes=self._view(level.boxes),
            anchors=self._view(level.anchors),
            variances=self._view(level.variances),
            number=number,
            rows=level.rows,
            classes=level.classes,
            grid_width=level.grid_width,
            grid_stride_x=stride_x,
            grid_stride_y=stride_y,
        )

    def _select(self, level: Level) -> SelectRecord:
        job, select = self.job, self.job.select
        floor, class_floors = _floors(job, select.label_count or level.classes)
        return SelectRecord(
            class_floors=self._view(class_floors),
            row_weights=self._view(select.row_weights),
            row_gate=self._view(select.row_gate),
            row_counts=self._view(select.row_counts),
            floor=floor,
            label_count=select.label_count,
            skipped_class=select.skipped_class,
            top_k=_top_k(job, level),
            best_class_only=select.best_class_only,
            in_row_order=select.in_row_order,
            rows_end_to_end=select.rows_end_to_end,
            ties_by_class=job.rules.ties_by_class,
        )

    def _decode(self) -> DecodeRecord:
        rules, decode = self.job.rules, self.job.decode
        weight_x, weight_y, weight_w, weight_h = decode.weights
        angle_low, angle_high = decode.angle_bounds or (-math.inf, math.inf)
        return DecodeRecord(
            image_info=self._view(decode.image_info),
            weight_x=weight_x,
            weight_y=weight_y,
            weight_w=weight_w,
            weight_h=weight_h,
            min_size=-math.inf if decode.min_size is None else decode.min_size,
            angle_to_degrees=decode.angle_to_degrees,
            angle_low=angle_low,
            angle_high=angle_high,
            clip_angle=decode.clip_angle,
            pixel=float(rules.plus_one),
            box_shape=decode.shape,
            coding=decode.coding,
            clip=decode.clip,
            rescale=decode.rescale,
            order_corners=rules.order_corners,
        )

    def _suppress(self) -> SuppressRecord:
        rules, suppress, metric = self.job.rules, self.job.suppress, self.job.metric
        disabled = rules.zero_iou_disables and to_float32(suppress.iou_threshold) <= 0
        bound = rules.iou_bound(suppress.iou_threshold)
        return SuppressRecord(
            labels=self._view(suppress.labels),
            bound=bound,
            skip_bound=metric.skip_bound(min(bound, 0.5 * suppress.eta) if suppress.eta < 1 else bound),
            min_gap=0.0 if rules.gaps_are_disjoint else -float(rules.plus_one),
            eta=suppress.eta,
            sigma=suppress.sigma,
            min_score=suppress.min_score,
            method=Method.NONE if disabled else suppress.method,
            metric=metric,
            grouping=suppress.grouping,
            nan_suppresses=rules.iou_test is IouTest.NOT_AT_MOST,
            truncate_labels=rules.truncate_labels,
        )

    def _pack(self, columns: tuple[ColumnRecord, ...]) -> PackRecord:
        job, layout = self.job, self.layout
        return PackRecord(
            extras=self._view(layout.extras),
            output_transform=self._view(job.output_transform),
            output_size=self._view(job.output_size),
            columns=columns + (_NO_COLUMN,) * (MAX_COLUMNS - len(columns)),
            column_count=len(columns),
            capacity=layout.capacity,
            placement=layout.placement,
            by_class=layout.by_class,
            placeholder=layout.placeholder,
            clip_to_unit=job.clip_to_unit,
            sigmoid=job.rules.takes_logits,
        )

    def _view(self, view: View | None) -> ViewRecord:
        if view is None:
            return _NO_VIEW
        if max(abs(view.row_stride), abs(view.class_stride), abs(view.item_stride)) >= 2**31:
            raise NeedsCopy
        operand, source = view.operand, view.operand.source
        if isinstance(source, np.ndarray):
            self.constants.append(source)
            source = self._array_count + len(self.constants) - 1
        return ViewRecord(
            address=_handle(self._targets, source, operand.offset * ITEM_SIZES[operand.dtype]),
            image_stride=view.image_stride,
            row_stride=view.row_stride,
            class_stride=view.class_stride,
            item_stride=view.item_stride,
            dtype=operand.dtype,
        )

    def _take_bindings(self, offsets: Sequence[int], targets: Sequence[AddressTarget]) -> list[Binding]:
        """Find the handles among these fields of every record, and leave 0 in their place."""
        words, bindings = memoryview(self._bytes).cast("q"), []
        for start in range(0, len(self._bytes), JOB_RECORD.itemsize):
            for offset in offsets:
                if handle := words[(start + offset) // 8]:
                    words[(start + offset) // 8] = 0
                    bindings.append((start + offset, *targets[handle - 1]))
        return bindings


def _handle(targets: list[AddressTarget], array: int, offset: int) -> int:
    targets.append((array, offset))
    return len(targets)  # never 0, which stays the address of what is absent


@functools.lru_cache(maxsize=256)  # new shapes seldom bring new outputs
def _columns(outputs: tuple[Output, ...]) -> tuple[tuple[ColumnRecord, ...], Sequence[AddressTarget]]:
    records: list[ColumnRecord] = []
    targets: list[AddressTarget] = []
    for index, output in enumerate(outputs):
        row_stride, skipped = sum(column.width for column in output.columns), 0
        for column in output.columns:
            record = ColumnRecord(
                address=_handle(targets, index, skipped * ITEM_SIZES[output.dtype]),
                field=column.field,
                dtype=output.dtype,
                row_stride=row_stride,
                width=column.width,
                shift=column.shift,
                fill=output.fill,
            )
            records.append(record)
            skipped += column.width
    return tuple(records), targets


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
