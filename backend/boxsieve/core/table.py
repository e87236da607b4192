"""The bytes that an engine reads: one `JobRecord` per level of each job, so that jobs merge by concatenation.

`job.py` explains the fields. Here thresholds are already in their one canonical form, limits are plain numbers, and an
absent view has address 0. After a change, `python -m boxsieve.cuda.header` brings it to the kernels.
"""

from typing import Annotated, NamedTuple

from boxsieve.core.job import MAX_COLUMNS, Clip, Coding, Field, Grouping, Method, Placement, Shape
from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType
from boxsieve.core.records import InputAddress, Int64, OutputAddress, dtype_of

# Keeps every index within an image, and the two halves of a tie-break index together, inside 32 bits.
MAX_PAIRS = 2**30


class ViewRecord(NamedTuple):
    """Strides count elements."""

    address: InputAddress = 0
    image_stride: Int64 = 0
    row_stride: int = 0
    class_stride: int = 0
    item_stride: int = 0
    dtype: DType = DType.FLOAT32


class LevelRecord(NamedTuple):
    scores: ViewRecord
    boxes: ViewRecord
    anchors: ViewRecord
    variances: ViewRecord
    number: int  # among the job's levels
    rows: int  # with `rows_end_to_end`, of all images together
    classes: int
    grid_width: int
    grid_stride_x: float
    grid_stride_y: float


class SelectRecord(NamedTuple):
    class_floors: ViewRecord  # [c], tested after `floor`, which is then the lowest of them
    row_weights: ViewRecord
    row_gate: ViewRecord
    row_counts: ViewRecord  # untrusted: each is clamped to between 0 and the rows that are left
    floor: float  # a score passes at `score >= floor`
    label_count: int  # if positive, the length of `class_floors`, which then go by label
    skipped_class: int
    top_k: int  # at most rows * classes
    best_class_only: bool
    in_row_order: bool
    rows_end_to_end: bool  # moves only `scores` and `boxes`
    ties_by_class: bool


class DecodeRecord(NamedTuple):
    image_info: ViewRecord
    weight_x: float
    weight_y: float
    weight_w: float
    weight_h: float
    min_size: float  # -inf for none
    angle_to_degrees: float
    angle_low: float  # -inf and inf for no bounds
    angle_high: float
    clip_angle: float
    pixel: float  # 1 with `plus_one`, else 0
    box_shape: Shape
    coding: Coding
    clip: Clip
    rescale: bool
    order_corners: bool


class SuppressRecord(NamedTuple):
    labels: ViewRecord
    bound: float  # a kept box suppresses at `overlap > bound`
    skip_bound: float  # see `Metric.skip_bound`
    min_gap: float  # a side of the intersection is `gap + pixel` if `gap >= min_gap`, else 0
    eta: float
    sigma: float
    min_score: float
    method: Method
    metric: Metric
    grouping: Grouping
    nan_suppresses: bool
    truncate_labels: bool


class ColumnRecord(NamedTuple):
    """Entry k of output row j is element `j * row_stride + k` after `address`."""

    address: OutputAddress = 0
    field: Field = Field.SCORE
    dtype: DType = DType.FLOAT32
    row_stride: int = 0
    width: int = 0
    shift: int = 0
    fill: int = 0


class PackRecord(NamedTuple):
    extras: ViewRecord
    output_transform: ViewRecord
    output_size: ViewRecord
    columns: Annotated[tuple[ColumnRecord, ...], MAX_COLUMNS]
    column_count: int
    capacity: int
    placement: Placement
    by_class: bool
    placeholder: bool
    clip_to_unit: bool
    sigmoid: bool


class JobRecord(NamedTuple):
    level: LevelRecord
    select: SelectRecord
    decode: DecodeRecord
    suppress: SuppressRecord
    pack: PackRecord
    images: int
    levels: int  # the job's records are adjacent, and differ only in `level`, `select` and `class_limit`
    image_limit: int  # at most `capacity`, and at most the job's candidates
    class_limit: int  # at most `rows`


JOB_RECORD = dtype_of(JobRecord)
