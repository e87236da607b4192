"""The bytes that an engine reads: one `ROW` per level of each job, so that jobs merge by concatenation.

`job.py` explains the fields. Here thresholds are already in their one canonical form, limits are plain
numbers, and an absent view has address 0. `cuda/kernels/table.cuh` mirrors this layout.
"""

import numpy as np

MAX_COLUMNS = 6
# Keeps every index within an image, and the two halves of a tie-break index together, inside 32 bits.
MAX_PAIRS = 2**30


def _struct(**fields: object) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# Strides count elements.
VIEW = _struct(address="i8", image_stride="i8", row_stride="i4", class_stride="i4", item_stride="i4", dtype="i4")

LEVEL = _struct(
    scores=VIEW,
    boxes=VIEW,
    anchors=VIEW,
    variances=VIEW,
    index="i4",
    rows="i4",  # with `rows_end_to_end`, of all images together
    classes="i4",
    grid_width="i4",
    grid_stride_x="f4",
    grid_stride_y="f4",
)

SELECT = _struct(
    class_floors=VIEW,  # [c], tested after `floor`, which is then the lowest of them
    row_weights=VIEW,
    row_gate=VIEW,
    row_counts=VIEW,  # untrusted: each is clamped to between 0 and the rows that are left
    floor="f4",  # a score passes at `score >= floor`
    skipped_class="i4",
    top_k="i4",  # at most rows * classes
    best_class_only="?",
    in_row_order="?",
    rows_end_to_end="?",  # moves only `scores` and `boxes`; no other view by row comes with it
    ties_by_class="?",
)

DECODE = _struct(
    image_info=VIEW,
    weight_x="f4",
    weight_y="f4",
    weight_w="f4",
    weight_h="f4",
    min_size="f4",  # -inf for none
    angle_to_degrees="f4",
    angle_low="f4",  # -inf and inf for no bounds
    angle_high="f4",
    clip_angle="f4",
    pixel="f4",  # 1 with `plus_one`, else 0
    box_shape="u1",
    coding="u1",
    clip="u1",
    rescale="?",
    order_corners="?",
)

SUPPRESS = _struct(
    labels=VIEW,
    bound="f4",  # a kept box suppresses at `overlap > bound`
    skip_bound="f4",  # see `Metric.skip_bound`
    min_gap="f4",  # a side of the intersection is `gap + pixel` if `gap >= min_gap`, else 0
    eta="f4",
    sigma="f4",
    min_score="f4",
    method="u1",
    metric="u1",
    grouping="u1",
    nan_suppresses="?",
    truncate_labels="?",
)

# Entry k of output row j is element `j * row_stride + k` after `address`.
COLUMN = _struct(address="i8", field="i4", dtype="i4", row_stride="i4", width="i4", shift="i4", fill="i4")

PACK = _struct(
    extras=VIEW,
    output_transform=VIEW,
    output_size=VIEW,
    columns=(COLUMN, MAX_COLUMNS),
    column_count="i4",
    capacity="i4",
    placement="u1",
    by_class="?",
    placeholder="?",
    clip_to_unit="?",
    sigmoid="?",
)

ROW = _struct(
    level=LEVEL,
    select=SELECT,
    decode=DECODE,
    suppress=SUPPRESS,
    pack=PACK,
    images="i4",
    levels="i4",  # the job's rows are adjacent, and differ only in `level` and `select.top_k`
    image_limit="i4",  # at most `capacity`, and at most the job's candidates
    class_limit="i4",  # at most `rows`
)
