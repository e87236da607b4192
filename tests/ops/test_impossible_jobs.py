"""A job that an engine would misread is rejected, and the error says why. `tests/cuda` runs the possible ones."""

import contextlib
import functools
import itertools
import re
from collections import namedtuple

import numpy as np
import pytest

from boxsieve.core.errors import RefusalError
from boxsieve.core.job import (
    MAX_COLUMNS,
    Clip,
    Coding,
    Column,
    Decode,
    Field,
    Grouping,
    Job,
    Layout,
    Level,
    Limit,
    Method,
    Output,
    Placement,
    Select,
    Shape,
    Suppress,
)
from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType, constant
from boxsieve.core.plan import Plan
from boxsieve.core.rules import IouTest, Rules
from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import operator
from boxsieve.ops.results import detections, only, scalars, vectors
from tests.ops.cases import OPERATOR_NAMES, map_arrays, random_call

N, R, C = 2, 7, 3


def view(axes, *shape):
    return constant("given", np.zeros(shape)).view(axes)


BOXES, BY_ROW, COUNTS, SIZES = view("nri", N, R, 6), view("nr", N, R), view("n", N), view("ni", N, 2)
LEVEL = Level(R, C, view("nrc", N, R, C), BOXES)
ANCHORED, UNSCORED, NO_BOXES = (LEVEL._replace(**x) for x in ({"anchors": BOXES}, {"scores": None}, {"boxes": None}))
SCORES, BOX, COUNT = scalars(Field.SCORE), vectors(Field.BOX, 4), vectors(Field.COUNT, 1, DType.INT32)
SOFT = {"suppress": Suppress(Method.SOFT_GAUSSIAN, grouping=Grouping.CLASS), "rules": Rules(ties_by_class=True)}
END_TO_END = Select(row_counts=COUNTS, rows_end_to_end=True)
ALL_BOXES, ENTRIES = BOX._replace(tail=(N, R, C, 4)), vectors(Field.COUNT, N)


def layout(*outputs, placement=Placement.PADDED, capacity=5, **settings):
    return {"layout": Layout(only, placement, capacity, outputs, **settings)}


def every_box(*outputs):
    return {"levels": (UNSCORED,), **layout(*outputs or (ALL_BOXES, ENTRIES), placement=Placement.EVERY_BOX)}


def class_counts(width, shift=0, dtype=DType.INT32):
    return layout(Output(dtype, (width,), (Column(Field.CLASS_COUNTS, width, shift),)))


def job(**changes):
    return Job(**{"images": N, "levels": (LEVEL,), "rules": Rules(), **layout(SCORES), **changes})


CONTRADICTIONS = [
    ("`score_test` needs a member of ScoreTest", {"rules": Rules(IouTest.AT_LEAST)}),
    ("`method` needs a member of Method, got <Grouping", {"suppress": Suppress(Grouping.CLASS)}),
    ("`shape` needs a member of Shape, got 0", {"decode": Decode(0)}),
    ("`levels` is empty", {"levels": ()}),
    ("several levels cannot share", {"levels": (LEVEL, LEVEL), "select": Select(row_gate=BY_ROW)}),
    ("several levels cannot share", {"levels": (LEVEL, LEVEL), "select": Select(row_counts=COUNTS)}),
    ("`rows_end_to_end` needs `row_counts`", {"select": Select(rows_end_to_end=True)}),
    ("no other view by row", {"select": END_TO_END._replace(row_weights=BY_ROW)}),
    ("no other view by row", {"select": END_TO_END, "levels": (ANCHORED,), "decode": Decode(coding=Coding.DELTAS)}),
    ("`label_count` needs `labels`", {"select": Select(label_count=2)}),
    ("`in_row_order` needs", {"select": Select(in_row_order=True, top_k=2), "suppress": Suppress(Method.NONE)}),
    ("forgets the scores", {"select": Select(in_row_order=True), "suppress": Suppress(Method.NONE)}),
    ("Shape.ROTATED has no Coding.CENTRE_SIZE", {"decode": Decode(Shape.ROTATED, Coding.CENTRE_SIZE)}),
    ("Coding.DELTAS needs `anchors`", {"decode": Decode(coding=Coding.DELTAS)}),
    ("Coding.AS_GIVEN reads no `anchors`", {"levels": (ANCHORED,)}),
    ("`variances` need", {"levels": (LEVEL._replace(variances=BOXES),)}),
    ("suppression and `min_size` need `boxes`", {"levels": (NO_BOXES,)}),
    ("`weights` are four numbers, for", {"decode": Decode(weights=(10, 10, 5, 5))}),
    ("`weights` are four", {"levels": (ANCHORED,), "decode": Decode(coding=Coding.DELTAS, weights=(1, 1))}),
    ("Clip.EXACT needs `image_info`", {"decode": Decode(clip=Clip.EXACT)}),
    ("Clip.NONE reads no `image_info`", {"decode": Decode(image_info=SIZES)}),
    ("cannot be clipped", {"decode": Decode(Shape.TURNED_CORNERS, clip=Clip.EXACT, image_info=SIZES)}),
    ("`rescale` needs", {"decode": Decode(clip=Clip.EXACT, image_info=SIZES, rescale=True)}),
    ("`angle_bounds` need", {"decode": Decode(Shape.ROTATED, angle_bounds=(-90, 90))}),
    ("Metric.PROB_IOU does not measure Shape.UPRIGHT", {"suppress": Suppress(metric=Metric.PROB_IOU)}),
    ("Metric.IOS does not measure", {"decode": Decode(Shape.ROTATED), "suppress": Suppress(metric=Metric.IOS)}),
    ("no IouTest.NOT_AT", {"rules": Rules(iou_test=IouTest.NOT_AT_MOST), "suppress": Suppress(metric=Metric.PROB_IOU)}),
    ("Grouping.LABEL needs `labels`", {"suppress": Suppress(grouping=Grouping.LABEL)}),
    ("need Grouping.ALL", {"levels": (LEVEL, LEVEL), "suppress": Suppress(grouping=Grouping.CLASS)}),
    ("need Grouping.ALL", {"suppress": Suppress(grouping=Grouping.CLASS, eta=0.9)}),
    ("Method.FAST has no", {"suppress": Suppress(Method.FAST, eta=0.9)}),
    ("Method.FAST has no", {"suppress": Suppress(Method.FAST), "select": END_TO_END}),
    ("a soft method needs", SOFT | {"rules": Rules()}),
    ("a soft method needs", SOFT | {"suppress": Suppress(Method.SOFT_LINEAR)}),
    ("a soft method has no", SOFT | {"select": Select(top_k=3)}),
    ("a soft method has no", SOFT | {"limit": Limit(per_class=3)}),
    ("a positive `sigma`", SOFT | {"suppress": SOFT["suppress"]._replace(sigma=0.0)}),
    ("columns, got 0", layout()),
    (f"columns, got {MAX_COLUMNS + 1}", layout(*[SCORES] * (MAX_COLUMNS + 1))),
    ("an output has no columns", layout(SCORES, Output(DType.INT32, (), ()))),
    ("a `flat` output", layout(BOX._replace(flat=True), placement=Placement.TRIMMED)),
    ("Field.SCORE cannot be written as INT32", layout(scalars(Field.SCORE, DType.INT32))),
    ("Field.ROW cannot be written as FLOAT16", layout(scalars(Field.ROW, DType.FLOAT16))),
    ("Field.CLASS_COUNTS cannot be written as INT64", class_counts(C, dtype=DType.INT64)),
    ("an output of its own", layout(Output(DType.INT32, (2,), (Column(Field.ROW), Column(Field.COUNT))))),
    ("Field.ROW has no `shift`", layout(scalars(Field.ROW, shift=1))),
    ("Field.COUNT has no `fill`", layout(COUNT._replace(fill=-1))),
    ("Placement.PADDED needs `scores`", {"levels": (UNSCORED,)}),
    ("Placement.EVERY_BOX reads no `scores`", every_box() | {"levels": (LEVEL,)}),
    ("Field.BOX needs `boxes`", {"levels": (NO_BOXES,), "suppress": Suppress(Method.NONE), **layout(BOX)}),
    ("Placement.EVERY_BOX has two outputs", every_box(ALL_BOXES)),
    ("Placement.EVERY_BOX has one level", every_box() | {"levels": (UNSCORED, UNSCORED)}),
    ("Placement.EVERY_BOX has no `clip_to_unit`", every_box() | {"output_size": SIZES}),
    ("Placement.AT_RANK needs one level", {"levels": (LEVEL, LEVEL), **layout(SCORES, placement=Placement.AT_RANK)}),
    ("`by_class` needs Grouping.CLASS", layout(SCORES, by_class=True)),
    ("Field.EXTRAS needs `extras`", layout(scalars(Field.EXTRAS))),
    ("`extras` need one level", {"levels": (LEVEL, LEVEL), **layout(SCORES, extras=BY_ROW)}),
    ("Field.LABEL needs `labels`", {"padded_layout": detections(5, classes=Field.LABEL)}),
    ("must not wait", {"padded_layout": Layout(only, Placement.TRIMMED, 5, (SCORES,))}),
]

MISFITS = [
    ("`per_image` is negative", {"limit": Limit(-1)}),
    ("`top_k` is negative", {"select": Select(top_k=-1)}),
    ("`grid_width` is negative", {"levels": (LEVEL._replace(rows=-1),)}),
    ("a `placeholder` needs", layout(SCORES, capacity=0, placeholder=True)),
    ("Field.BOX has a width of 5, got 4", {"decode": Decode(Shape.ROTATED), **layout(BOX)}),
    ("Field.SCORE has a width of 1, got 2", layout(vectors(Field.SCORE, 2))),
    ("cannot have a width of -1", layout(vectors(Field.EXTRAS, -1), extras=BOXES)),
    ("`tail` (3,) does not hold the 4 items", layout(BOX._replace(tail=(3,)))),
    (f"does not hold the {N * R * C * 4} items", every_box(BOX, ENTRIES)),
    ("an entry of Field.COUNT for each image", every_box(ALL_BOXES, COUNT)),
    ("`grid_width` needs a Coding", {"levels": (LEVEL._replace(grid_width=7),)}),
    ("Grouping.LABEL needs one class, got 3", {"suppress": Suppress(grouping=Grouping.LABEL, labels=BY_ROW)}),
    ("`threshold` has 2 values for 3 classes", {"select": Select((0.1, 0.2))}),
    ("`enabled_classes` are not", {"select": Select(enabled_classes=(0, C))}),
    ("have no image axis", {"select": END_TO_END}),
    ("a `capacity` for every candidate", layout(SCORES, placement=Placement.AT_RANK, capacity=R * C - 1)),
    ("an entry for each class", class_counts(C, 1)),
    ("an entry for each class", class_counts(C, -1)),
    ("`scores` is read as [3, 7, 3, 1] (n, r, c, i), beyond given [2, 7, 3]", {"images": N + 1}),
    ("`scores` is read as", {"levels": (LEVEL._replace(scores=view("ncr", N, R, C)),)}),
    ("`scores` is read as", {"levels": (LEVEL._replace(scores=view("nrc", N, 0, C)),)}),
    ("`boxes` is read as", {"levels": (LEVEL._replace(boxes=view("nri", N, R, 4)),), "decode": Decode(Shape.ROTATED)}),
    ("`image_info` is read as", {"decode": Decode(clip=Clip.TRUNCATED, image_info=SIZES)}),
    ("`row_weights` is read as", {"select": Select(row_weights=view("nr", N, R - 1))}),
    ("`extras` is read as", layout(vectors(Field.EXTRAS, 7), extras=BOXES)),
    ("`output_transform` is read as", {"output_transform": SIZES}),
]


def rejected(reason):
    return pytest.raises(ValueError, match=f"^impossible Job: .*{re.escape(reason)}")


@pytest.mark.parametrize("changes", [{}, SOFT, every_box(), class_counts(C), class_counts(C + 1, 1)])
def test_the_jobs_that_the_cases_start_from_are_possible(changes):
    made = job(**changes)
    assert len(Plan(made, made.layout, 0).records) == 1


@pytest.mark.parametrize(("reason", "changes"), [pytest.param(*each, id=each[0]) for each in CONTRADICTIONS + MISFITS])
def test_parts_and_sizes_that_do_not_fit_are_rejected_before_an_engine_runs(reason, changes):
    made = job(**changes)
    with rejected(reason):
        Plan(made, made.layout, 0)


def test_the_error_does_not_blame_the_caller_of_the_operator():
    @operator("scores")
    def forgetful(scores):
        return Job(1, (Level(3, 1, scores.view("r")),), Rules(), detections(3))

    with rejected("suppression and `min_size` need `boxes`; Field.BOX needs `boxes`") as raised:
        forgetful.function()(np.ones(3, np.float32))
    assert not isinstance(raised.value, RefusalError)


def test_every_column_that_a_layout_may_have_is_written(device):
    columns = namedtuple("Columns", [f"plus_{shift}" for shift in range(MAX_COLUMNS)])

    @operator("scores")
    def repeated(scores):
        outputs = tuple(scalars(Field.CLASS, DType.INT32, shift=shift) for shift in range(MAX_COLUMNS))
        result = Layout(columns, Placement.PADDED, 1, outputs)
        return Job(1, (Level(1, 3, scores.view("c")),), Rules(), result, suppress=Suppress(Method.NONE))

    found = device.run(repeated.function(), np.float32([0.1, 0.9, 0.5]))
    assert [each.item() for each in found] == list(range(1, MAX_COLUMNS + 1))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_no_arguments_make_an_operator_describe_an_impossible_job(name):
    """Every axis of one size is cut to 0 or 1, which either stays a call or is refused."""
    described = OPERATORS[name]
    accepted = 0
    for seed in range(12):
        arguments, sizes = random_call(name, seed), set()
        map_arrays(lambda array, sizes=sizes: sizes.update(array.shape), arguments)
        for size, left, padded in itertools.product(sizes, (0, 1), (False, True)):
            with contextlib.suppress(RefusalError):
                described.prepare(map_arrays(functools.partial(cut, size, left), arguments), padded=padded)
                accepted += 1
    assert accepted >= 12


def cut(size, left, array):
    return array[tuple(slice(left if each == size else None) for each in array.shape)]
