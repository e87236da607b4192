"""What an operator asks of an engine: select -> decode -> suppress -> limit -> pack.

A candidate is a (row, class) pair of one level of one image. Its rank is its place in the level when
candidates are sorted by descending score, with ties settled by `Rules.ties_by_class`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType, Operand, View
from boxsieve.core.rules import Rules

MAX_COLUMNS = 8  # of all a layout's outputs together


class Level(NamedTuple):
    """The inputs of one feature level. Most operators have one. Levels never suppress each other."""

    rows: int
    classes: int
    scores: View | None = None  # [n, r, c]
    boxes: View | None = None  # [n, r, c, i]: boxes or deltas
    anchors: View | None = None  # [n, r, c, i]
    variances: View | None = None  # [n, r, c, i]: multiply the first four deltas
    grid_width: int = 0  # if positive, the anchor of row r moves by (r % width, r // width) times `grid_stride`
    grid_stride: tuple[float, float] = (0.0, 0.0)  # x, y


class Select(NamedTuple):
    """Which pairs are candidates. A NaN score never is."""

    threshold: float | tuple[float | None, ...] | None = None  # one for all, or one per class
    enabled_classes: tuple[int, ...] | None = None
    skipped_class: int = -1
    best_class_only: bool = False  # a row stands only under its best class, whose own threshold then applies
    top_k: int | None = None  # per level; counts candidates that `Decode` goes on to drop
    in_row_order: bool = False  # rank by index alone
    row_weights: View | None = None  # [n, r]: multiply the scores
    row_gate: View | None = None  # [n, r]: only rows with a value >= 0 take part
    row_counts: View | None = None  # [n]: only this many leading rows of each image take part
    rows_end_to_end: bool = False  # an image's rows start where those of the image before it end
    # If positive, `threshold` and `enabled_classes` go by a row's label, as an integer, and are for this many labels.
    # The last also stands for every label outside them.
    label_count: int = 0


class Shape(IntEnum):
    """What the numbers of a box mean once decoded."""

    UPRIGHT = 0  # x1, y1, x2, y2
    ROTATED = 1  # cx, cy, w, h, angle
    TURNED_CORNERS = 2  # x1, y1, x2, y2, sin, cos; output as ROTATED, in counter-clockwise degrees


class Coding(IntEnum):
    AS_GIVEN = 0
    CENTRE_SIZE = 1  # cx, cy, w, h to corners
    DELTAS = 2  # R-CNN deltas on anchors of the job's `Shape`, with the size delta clamped
    CENTRE_DELTAS = 3  # the same on cx, cy, w, h anchors, to corners, with no clamp
    CORNER_OFFSETS = 4  # added to the anchor, after ordering the corners of both
    ANGLE_APART = 5  # for `Shape.ROTATED`: `boxes` has cx, cy, w, h, and `anchors` [n, r] the angle


class Clip(IntEnum):
    """How a row (height, width[, scale]) of `Decode.image_info` bounds a box."""

    NONE = 0
    EXACT = 1
    TRUNCATED = 2  # to whole pixels; `min_size` is multiplied by the scale, and the centre must lie inside
    UNSCALED = 3  # to int(size / scale + 0.5), after anchors were divided by the scale


class Decode(NamedTuple):
    """How a candidate becomes a box. One that is not finite before clipping, or is too small, is dropped."""

    shape: Shape = Shape.UPRIGHT
    coding: Coding = Coding.AS_GIVEN
    clip: Clip = Clip.NONE
    image_info: View | None = None  # [n, i]
    min_size: float | None = None
    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # divide the first four deltas
    rescale: bool = False  # multiply the clipped box by the image's scale
    angle_to_degrees: float = 1.0  # turns a box's angle into counter-clockwise degrees, with y pointing down
    angle_bounds: tuple[float, float] | None = None  # a decoded angle outside them moves by their span, once
    clip_angle: float = 0.0  # rotated boxes are clipped only up to this absolute angle


class Method(IntEnum):
    NONE = 0
    GREEDY = 1
    SOFT_LINEAR = 2
    SOFT_GAUSSIAN = 3
    FAST = 4  # Fast NMS: as GREEDY, but a suppressed box still suppresses

    @property
    def is_soft(self) -> bool:
        return self in (Method.SOFT_LINEAR, Method.SOFT_GAUSSIAN)


class Grouping(IntEnum):
    """Which boxes of a level can suppress each other."""

    ALL = 0
    CLASS = 1
    LABEL = 2


class Suppress(NamedTuple):
    """Which boxes a better one removes, or under a soft method lowers."""

    method: Method = Method.GREEDY
    iou_threshold: float = 0.5
    grouping: Grouping = Grouping.ALL
    labels: View | None = None  # [n, r]
    eta: float = 1.0  # after each kept box, a threshold above 0.5 is multiplied by this
    sigma: float = 0.5
    min_score: float = 0.0  # soft methods drop a box that decays below this
    metric: Metric | None = None  # None is the IoU of `Decode.shape`


class Limit(NamedTuple):
    """How many survivors stay. Ties between levels go to the lower level, and soft ties to the earlier pick."""

    per_image: int | None = None
    per_class: int | None = None  # within a level; a survivor beyond it is left out, but still suppresses


class Field(IntEnum):
    """What a column of an output holds."""

    SCORE = 0
    BOX = 1
    ROW = 2
    CLASS = 3  # plus the column's `shift`
    IMAGE = 4
    LABEL = 5  # the row's value in `Suppress.labels`
    EXTRAS = 6  # the row's values in `Layout.extras`
    COUNT = 7  # one per image
    CLASS_COUNTS = 8  # `width` per image: entry j counts class j - shift
    TOTAL = 9  # one per job


class Column(NamedTuple):
    field: Field
    width: int = 1
    shift: int = 0


class Output(NamedTuple):
    """One result array: its columns side by side. `output_shapes` adds the leading axes to `tail`."""

    dtype: DType
    tail: tuple[int, ...]
    columns: tuple[Column, ...]
    fill: int = 0
    flat: bool = False  # [N, M, width] is returned as [N, M * width]


class Placement(IntEnum):
    PADDED = 0  # `capacity` rows per image
    AT_RANK = 1  # as PADDED, but each survivor sits at its rank
    PACKED = 2  # images end to end, then padding up to N * capacity rows
    TRIMMED = 3  # images end to end, and no more; the only placement that waits for the device
    EVERY_BOX = 4  # no selection or suppression: see `Engine.decode`


class Layout(NamedTuple):
    result: Callable[..., object]  # builds the return value from the output arrays
    placement: Placement
    capacity: int  # the most rows that one image can get
    outputs: tuple[Output, ...]
    by_class: bool = False  # by ascending class, then pick order, not by score
    placeholder: bool = False  # an image with no survivor counts one row of padding
    extras: View | None = None  # [n, r, i]


class Job(NamedTuple):
    """Not every mix of these parts has a meaning. Planning one without raises `ValueError`: see `job_checks.py`."""

    images: int
    levels: tuple[Level, ...]
    rules: Rules
    layout: Layout
    padded_layout: Layout | None = None  # for `boxsieve.padded`, where it is not `layout`
    select: Select = Select()
    decode: Decode = Decode()
    suppress: Suppress = Suppress()
    limit: Limit = Limit()
    clip_to_unit: bool = False  # output boxes are clipped to [0, 1], before `output_transform`
    output_transform: View | None = None  # [n, i]: scale x, scale y, offset x, offset y
    output_size: View | None = None  # [n, i]: height, width; clips upright boxes
    value_checks: tuple[tuple[Operand, Callable[[np.ndarray], None]], ...] = ()  # skipped where they would wait

    @property
    def metric(self) -> Metric:
        if self.suppress.metric is not None:
            return self.suppress.metric
        return Metric.IOU if self.decode.shape is Shape.UPRIGHT else Metric.ROTATED_IOU


def output_shapes(layout: Layout, images: int, total: int = 0) -> list[tuple[int, ...]]:
    """Return the shape of each output. `total` is the number of survivors, for `Placement.TRIMMED`."""
    rows: tuple[int, ...] = (images, layout.capacity)
    if layout.placement is Placement.EVERY_BOX:
        return [output.tail for output in layout.outputs]
    if layout.placement is Placement.PACKED:
        rows = (images * layout.capacity,)
    elif layout.placement is Placement.TRIMMED:
        rows = (total,)
    shapes: list[tuple[int, ...]] = []
    for output in layout.outputs:
        first = output.columns[0]
        if first.field >= Field.COUNT:
            shapes.append((1,) if first.field is Field.TOTAL else (images, *output.tail))
        else:
            shapes.append((images, layout.capacity * first.width) if output.flat else rows + output.tail)
    return shapes
