"""The jobs that have no meaning. An engine checks nothing, so it would misread one, ignore a part of it, or overrun.

They are rejected when a plan is made. The error is a bug in an operator, never its caller's fault.
"""

import math
from collections.abc import Iterator

from boxsieve.core.job import (
    MAX_COLUMNS,
    Clip,
    Coding,
    Field,
    Grouping,
    Job,
    Layout,
    Level,
    Method,
    Output,
    Placement,
    Shape,
)
from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType, View
from boxsieve.core.rules import IouTest, ScoreTest

_CODINGS = {
    Shape.UPRIGHT: frozenset(Coding) - {Coding.ANGLE_APART},
    Shape.ROTATED: frozenset({Coding.AS_GIVEN, Coding.DELTAS, Coding.ANGLE_APART}),
    Shape.TURNED_CORNERS: frozenset({Coding.AS_GIVEN}),
}
_ON_ANCHORS = frozenset({Coding.DELTAS, Coding.CENTRE_DELTAS, Coding.CORNER_OFFSETS})
_WITH_VARIANCES = frozenset({Coding.DELTAS, Coding.CENTRE_DELTAS})
_WITH_SCALE = frozenset({Clip.TRUNCATED, Clip.UNSCALED})
_UPRIGHT_METRICS = frozenset({Metric.IOU, Metric.IOS})
_BOX_ITEMS = {Shape.UPRIGHT: 4, Shape.ROTATED: 5, Shape.TURNED_CORNERS: 6}
_COUNTS = frozenset({Field.COUNT, Field.CLASS_COUNTS, Field.TOTAL})
_SHIFTED = frozenset({Field.CLASS, Field.CLASS_COUNTS})
_ANY_WIDTH = frozenset({Field.EXTRAS, Field.CLASS_COUNTS})
_END_TO_END = frozenset({Placement.PACKED, Placement.TRIMMED})
_FLOAT, _ANY_TYPE = (DType.FLOAT32,), (DType.FLOAT32, DType.INT32, DType.INT64)
_SUMMED = (DType.FLOAT32, DType.INT32)  # what both engines can add one to
_TYPES = {Field.SCORE: _FLOAT, Field.BOX: _FLOAT, Field.CLASS_COUNTS: _SUMMED}


def check_job(job: Job, layout: Layout) -> None:
    _reject(list(_enum_faults(job)))  # each group of checks relies on the one before
    faults = [*_select_faults(job), *_decode_faults(job), *_suppress_faults(job), *_layout_faults(job, job.layout)]
    if job.padded_layout is not None:
        faults += _layout_faults(job, job.padded_layout)
        if job.padded_layout.placement is Placement.TRIMMED:
            faults.append("`padded_layout` must not wait for the device, so it cannot be Placement.TRIMMED")
    _reject(faults)
    faults = [*_count_faults(job, layout), *_width_faults(job, layout), *_overrun_faults(job, layout)]
    for level in job.levels:
        faults += _level_faults(job, layout, level)
    _reject(faults)


def _reject(faults: list[str]) -> None:
    if faults:
        raise ValueError(f"impossible Job: {'; '.join(dict.fromkeys(faults))}")


def _enum_faults(job: Job) -> Iterator[str]:
    """Parts are often filled by position, and one enum's member equals another's."""
    rules, decode, suppress = job.rules, job.decode, job.suppress
    for name, value, enum in (
        ("score_test", rules.score_test, ScoreTest),
        ("iou_test", rules.iou_test, IouTest),
        ("shape", decode.shape, Shape),
        ("coding", decode.coding, Coding),
        ("clip", decode.clip, Clip),
        ("method", suppress.method, Method),
        ("grouping", suppress.grouping, Grouping),
        ("metric", job.metric, Metric),
        ("placement", job.layout.placement, Placement),
        ("placement", (job.padded_layout or job.layout).placement, Placement),
    ):
        if type(value) is not enum:
            yield f"`{name}` needs a member of {enum.__name__}, got {value!r}"


def _select_faults(job: Job) -> Iterator[str]:
    select, levels = job.select, job.levels
    by_row = select.row_weights or select.row_gate or job.suppress.labels
    if not levels:
        yield "`levels` is empty"
    if len(levels) > 1 and (by_row or select.row_counts):
        yield "several levels cannot share `row_weights`, `row_gate`, `row_counts` or `labels`"
    if select.rows_end_to_end:
        if not select.row_counts:
            yield "`rows_end_to_end` needs `row_counts`"
        if by_row or any(level.anchors or level.variances for level in levels):
            yield "`rows_end_to_end` moves only `scores` and `boxes`, so no other view by row can come with it"
    if select.label_count and not job.suppress.labels:
        yield "`label_count` needs `labels`"
    if select.in_row_order and (len(levels) > 1 or select.top_k is not None or job.suppress.method is not Method.NONE):
        yield "`in_row_order` needs one level, no `top_k` and Method.NONE"


def _decode_faults(job: Job) -> Iterator[str]:
    decode = job.decode
    shape, coding, clip = decode.shape, decode.coding, decode.clip
    if coding not in _CODINGS[shape]:
        yield f"Shape.{shape.name} has no Coding.{coding.name}"
    reads_anchors = coding in _ON_ANCHORS or coding is Coding.ANGLE_APART
    for level in job.levels:
        if reads_anchors != (level.anchors is not None):
            yield f"Coding.{coding.name} {'needs' if reads_anchors else 'reads no'} `anchors`"
        if level.variances and not (coding in _WITH_VARIANCES and shape is Shape.UPRIGHT):
            yield "`variances` need the deltas of upright boxes"
        if not level.boxes and (job.suppress.method is not Method.NONE or decode.min_size is not None):
            yield "suppression and `min_size` need `boxes`"
    if len(decode.weights) != 4 or (coding is not Coding.DELTAS and tuple(decode.weights) != (1, 1, 1, 1)):
        yield "`weights` are four numbers, for Coding.DELTAS"
    if (clip is Clip.NONE) != (decode.image_info is None):
        yield f"Clip.{clip.name} {'reads no' if clip is Clip.NONE else 'needs'} `image_info`"
    if clip is not Clip.NONE and shape is Shape.TURNED_CORNERS:
        yield "Shape.TURNED_CORNERS cannot be clipped"
    if decode.rescale and clip not in _WITH_SCALE:
        yield "`rescale` needs a Clip that reads the image's scale"
    if decode.angle_bounds and not (shape is Shape.ROTATED and coding is Coding.DELTAS):
        yield "`angle_bounds` need Shape.ROTATED and Coding.DELTAS"


def _suppress_faults(job: Job) -> Iterator[str]:
    suppress, metric = job.suppress, job.metric
    method, grouping = suppress.method, suppress.grouping
    if (metric in _UPRIGHT_METRICS) != (job.decode.shape is Shape.UPRIGHT):
        yield f"Metric.{metric.name} does not measure Shape.{job.decode.shape.name}"
    if metric is Metric.PROB_IOU and job.rules.iou_test is IouTest.NOT_AT_MOST:
        yield "Metric.PROB_IOU has no IouTest.NOT_AT_MOST"
    if grouping is Grouping.LABEL and not suppress.labels:
        yield "Grouping.LABEL needs `labels`"
    if grouping is not Grouping.ALL and (len(job.levels) > 1 or suppress.eta < 1):
        yield "several levels, and `eta` below 1, need Grouping.ALL"
    if method is Method.FAST and (suppress.eta < 1 or job.select.rows_end_to_end):
        yield "Method.FAST has no `eta` or `rows_end_to_end`"
    if method.is_soft:
        if grouping is not Grouping.CLASS or not job.rules.ties_by_class:
            yield "a soft method needs Grouping.CLASS and `ties_by_class`"
        if job.select.top_k is not None or job.limit.per_class is not None:
            yield "a soft method has no `top_k` or `per_class` limit"
        if method is Method.SOFT_GAUSSIAN and not suppress.sigma > 0:
            yield "Method.SOFT_GAUSSIAN needs a positive `sigma`"


def _layout_faults(job: Job, layout: Layout) -> Iterator[str]:
    placement, grouping = layout.placement, job.suppress.grouping
    fields = [column.field for output in layout.outputs for column in output.columns]
    if not 0 < len(fields) <= MAX_COLUMNS:
        yield f"a layout has from 1 to {MAX_COLUMNS} columns, got {len(fields)}"
    for output in layout.outputs:
        if fault := _output_fault(output, placement):
            yield fault
    every_box = placement is Placement.EVERY_BOX
    for level in job.levels:
        if every_box == (level.scores is not None):
            yield f"Placement.{placement.name} {'reads no' if every_box else 'needs'} `scores`"
        if not level.boxes and Field.BOX in fields:
            yield "Field.BOX needs `boxes`"
    if every_box and (fields != [Field.BOX, Field.COUNT] or layout.outputs[-1].dtype not in _SUMMED):
        yield "Placement.EVERY_BOX has two outputs: Field.BOX, and Field.COUNT as FLOAT32 or INT32"
    if every_box and (len(job.levels) > 1 or job.select.row_counts):
        yield "Placement.EVERY_BOX has one level, and no `row_counts`"
    if every_box and (job.clip_to_unit or job.output_transform or job.output_size):
        yield "Placement.EVERY_BOX has no `clip_to_unit`, `output_transform` or `output_size`"
    if placement is Placement.AT_RANK and (len(job.levels) > 1 or grouping is Grouping.CLASS):
        yield "Placement.AT_RANK needs one level, and Grouping.ALL or LABEL"
    if layout.by_class and grouping is not Grouping.CLASS:
        yield "`by_class` needs Grouping.CLASS"
    if not layout.extras and Field.EXTRAS in fields:
        yield "Field.EXTRAS needs `extras`"
    if layout.extras and (len(job.levels) > 1 or job.select.rows_end_to_end):
        yield "`extras` need one level, and no `rows_end_to_end`"
    if not job.suppress.labels and Field.LABEL in fields:
        yield "Field.LABEL needs `labels`"
    if job.select.in_row_order and (layout.by_class or Field.SCORE in fields):
        yield "`in_row_order` forgets the scores, so it has no Field.SCORE or `by_class`"


def _output_fault(output: Output, placement: Placement) -> str | None:
    alone = len(output.columns) == 1
    if not output.columns:
        return "an output has no columns"
    if output.flat and (not alone or placement in _END_TO_END):
        return "a `flat` output has one column, and the same number of rows for each image"
    for field, _, shift in output.columns:
        if output.dtype not in _TYPES.get(field, _ANY_TYPE):
            return f"Field.{field.name} cannot be written as {output.dtype.name}"
        if not alone and field in _COUNTS:
            return f"Field.{field.name} needs an output of its own"
        if shift and field not in _SHIFTED:
            return f"Field.{field.name} has no `shift`"
        if output.fill and field in _COUNTS:
            return f"Field.{field.name} has no `fill`"
    return None


def _count_faults(job: Job, layout: Layout) -> Iterator[str]:
    for name, count in (
        ("images", job.images),
        ("capacity", layout.capacity),
        ("label_count", job.select.label_count),
        ("top_k", job.select.top_k),
        ("per_image", job.limit.per_image),
        ("per_class", job.limit.per_class),
    ):
        if count is not None and count < 0:
            yield f"`{name}` is negative"
    if layout.placeholder and layout.capacity == 0 and layout.placement is not Placement.TRIMMED:
        yield "a `placeholder` needs a `capacity` of at least 1"


def _width_faults(job: Job, layout: Layout) -> Iterator[str]:
    every_box, box_width = layout.placement is Placement.EVERY_BOX, min(_BOX_ITEMS[job.decode.shape], 5)
    for output in layout.outputs:
        items = 0
        for field, width, _ in output.columns:
            items += width
            if field in _ANY_WIDTH or (every_box and field is Field.COUNT):
                if width < (len(output.columns) > 1):
                    yield f"Field.{field.name} cannot have a width of {width} here"
            elif width != (wanted := box_width if field is Field.BOX else 1):
                yield f"Field.{field.name} has a width of {wanted}, got {width}"
        if every_box and field is Field.BOX:
            items *= job.images * job.levels[0].rows * job.levels[0].classes
        elif every_box and items < (min(job.images, 1) if job.suppress.labels else job.images):
            yield "Placement.EVERY_BOX needs an entry of Field.COUNT for each image"
        if math.prod(output.tail) != items:
            yield f"an output's `tail` {output.tail} does not hold the {items} items of its columns"


def _level_faults(job: Job, layout: Layout, level: Level) -> Iterator[str]:
    select, classes = job.select, level.classes
    if min(level.rows, classes, level.grid_width) < 0:
        yield "`rows`, `classes` or `grid_width` is negative"
    if level.grid_width and job.decode.coding not in _ON_ANCHORS:
        yield "`grid_width` needs a Coding with anchors"
    if job.suppress.grouping is Grouping.LABEL and classes != 1:
        yield f"Grouping.LABEL needs one class, got {classes}"
    floors = select.label_count or classes
    if isinstance(select.threshold, tuple) and len(select.threshold) != floors:
        yield f"`threshold` has {len(select.threshold)} values for {floors} classes"
    if select.enabled_classes and not 0 <= min(select.enabled_classes) <= max(select.enabled_classes) < floors:
        yield f"`enabled_classes` are not all among the {floors} classes"
    if select.rows_end_to_end and any(view.image_stride for view in (level.scores, level.boxes) if view):
        yield "with `rows_end_to_end`, `scores` and `boxes` have no image axis"
    if layout.placement is Placement.AT_RANK:
        ranks = level.rows * (min(classes, 1) if select.best_class_only else classes)
        if layout.capacity < (ranks if select.top_k is None else min(ranks, select.top_k)):
            yield "Placement.AT_RANK needs a `capacity` for every candidate"
    first, last = int(select.skipped_class == 0), classes - 1 - (select.skipped_class == classes - 1)
    for output in layout.outputs:
        field, width, shift = output.columns[0]
        if field is Field.CLASS_COUNTS and first <= last and not 0 <= first + shift <= last + shift < width:
            yield "Field.CLASS_COUNTS needs an entry for each class plus `shift`"


def _overrun_faults(job: Job, layout: Layout) -> Iterator[str]:
    """Each view, with the images, rows, classes and items that engines read through it."""
    select, decode, images, rows = job.select, job.decode, job.images, job.levels[0].rows
    items = 4 if decode.coding is Coding.ANGLE_APART else _BOX_ITEMS[decode.shape]
    infos = layout.outputs[1].columns[0].width if layout.placement is Placement.EVERY_BOX else images
    extras = [c.width for output in layout.outputs for c in output.columns if c.field is Field.EXTRAS]
    reads: list[tuple[str, View | None, int, int, int, int]] = [
        ("row_weights", select.row_weights, images, rows, 1, 1),
        ("row_gate", select.row_gate, images, rows, 1, 1),
        ("row_counts", select.row_counts, images, 1, 1, 1),
        ("image_info", decode.image_info, infos, 1, 1, 3 if decode.clip in _WITH_SCALE else 2),
        ("labels", job.suppress.labels, images, rows, 1, 1),
        ("extras", layout.extras, images, rows, 1, max(extras, default=0)),
        ("output_transform", job.output_transform, images, 1, 1, 4),
        ("output_size", job.output_size, images, 1, 1, 2),
    ]
    for level in job.levels:
        decoded = level.classes - (level.scores is not None and 0 <= select.skipped_class == level.classes - 1)
        reads += [
            ("scores", level.scores, images, level.rows, level.classes, 1),
            ("boxes", level.boxes, images, level.rows, decoded, items),
            ("anchors", level.anchors, images, level.rows, decoded, items),
            ("variances", level.variances, images, level.rows, decoded, 4),
        ]
    for read in reads:
        if (view := read[1]) and all(counts := read[2:]) and _overruns(view, counts):
            operand = view.operand
            yield f"`{read[0]}` is read as {list(counts)} (n, r, c, i), beyond {operand.name} {list(operand.shape)}"


def _overruns(view: View, counts: tuple[int, int, int, int]) -> bool:
    """A view no longer knows which axis had which name, but one with its stride must be long enough."""
    operand, lengths = view.operand, {0: math.inf}
    for stride, size in zip(operand.strides, operand.shape, strict=True):
        if size > lengths.get(stride, 0):
            lengths[stride] = size
    for count, stride in zip(counts, view[1:], strict=True):
        if count > lengths.get(stride, 1):
            return True
    return 0 in operand.shape
