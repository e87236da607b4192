"""Seeded jobs that mix the engine's options in ways that no single operator does."""

from collections import namedtuple

import numpy as np

from boxsieve.core import job as j
from boxsieve.core.metric import Metric
from boxsieve.core.operand import DType
from boxsieve.core.rules import IouTest, Rules, ScoreTest
from boxsieve.ops.operator import Operator
from boxsieve.ops.results import scalars, vectors

_ROWS = [0, 1, 5, 31, 33, 100, 255, 257, 513, 700, 1025, 2100]
_LIMITS = [None, None, None, 0, 1, 7, 64, 256, 513, 1100]
_ANCHORED = [j.Coding.DELTAS, j.Coding.CENTRE_DELTAS, j.Coding.CORNER_OFFSETS]
_CODINGS = {
    j.Shape.UPRIGHT: [j.Coding.AS_GIVEN] * 4 + [j.Coding.CENTRE_SIZE, *_ANCHORED],
    j.Shape.ROTATED: [j.Coding.AS_GIVEN, j.Coding.DELTAS, j.Coding.ANGLE_APART],
    j.Shape.TURNED_CORNERS: [j.Coding.AS_GIVEN],
}


class RandomJob:
    """`arrays` are the call's inputs, and `operator` takes them as one list."""

    def __init__(self, seed):
        self.rng, self.arrays = np.random.default_rng(seed), []
        pick, chance = self.pick, self.chance
        self.method = pick([*j.Method] + [j.Method.GREEDY] * 5)
        self.soft, self.fast = self.method.is_soft, self.method is j.Method.FAST
        self.grouping = j.Grouping.CLASS if self.soft else pick(list(j.Grouping))
        self.images = pick([0, 1, 1, 1, 2, 2, 3, 3])
        self.classes = 1 if self.grouping is j.Grouping.LABEL else pick([1, 2, 3, 11])
        self.shape = pick([j.Shape.UPRIGHT] * 4 + [j.Shape.ROTATED, j.Shape.TURNED_CORNERS])
        self.coding = pick(_CODINGS[self.shape])
        self.metric = pick([None, None, Metric.IOS if self.shape is j.Shape.UPRIGHT else Metric.PROB_IOU])
        self.tied, self.whole, self.broken = chance(0.4), chance(0.3), chance(0.3)
        levels = pick([1, 1, 2, 3]) if self.grouping is j.Grouping.ALL else 1
        self.rows = [pick(_ROWS[: 8 if self.soft or self.classes > 3 else None]) for _ in range(levels)]
        self.large = not self.soft and self.classes <= 3 and chance(0.3)  # so that many jobs take the wide route
        if self.large:
            self.rows[0] = pick(_ROWS[8:])
        may_join = levels == 1 and self.grouping is not j.Grouping.LABEL and not self.fast
        self.end_to_end = may_join and self.coding in (j.Coding.AS_GIVEN, j.Coding.CENTRE_SIZE) and chance(0.3)
        self.by_row = levels == 1 and not self.end_to_end  # whether views by row may come
        makers = [self._level(rows) for rows in self.rows]
        parts = {"select": self._select(), "decode": self._decode(), "suppress": self._suppress()}
        rules, limit = (
            self._rules(),
            j.Limit(
                pick([None, 513, 1100] if self.large else _LIMITS), None if self.soft else pick([None, None, 1, 3, 300])
            ),
        )
        layout, placing = self._layout(limit), self._placing()

        def describe(arrays):
            stages = {name: make(arrays) for name, make in parts.items()}
            levels = tuple(make(arrays) for make in makers)
            return j.Job(self.images, levels, rules, layout(arrays), limit=limit, **stages, **placing(arrays))

        self.operator = Operator(describe, (), ("arrays",))
        self.function = self.operator.function()

    def pick(self, values):
        return values[self.rng.integers(len(values))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def _input(self, values, axes, *, wanted=True, dtype=None):
        """Store an array with its axes in any order, and return how to view it."""
        if not wanted:
            return lambda arrays: None
        values = np.array(values, dtype or self.pick([np.float32] * 4 + [np.float16, np.float64]))
        if self.broken and values.dtype.kind == "f":
            hit = self.rng.random(values.shape) < 0.01
            values[hit] = self.rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-40, 6e4], hit.sum())
        order = self.rng.permutation(values.ndim)
        self.arrays.append(np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order)))
        index = len(self.arrays) - 1
        return lambda arrays: arrays[index].view(axes)

    def _boxes(self, size, centred):
        rng, objects = self.rng, size[-2] // 5 + 1
        centres = rng.uniform(0, 20 * objects**0.5, (objects, 2))[rng.integers(0, objects, size)]
        boxes = np.concatenate([centres + rng.normal(0, 2, (*size, 2)), rng.uniform(12, 24, (*size, 2))], -1)
        if self.whole:
            boxes = np.round(boxes / 6) * 2
            boxes[..., 2:] *= rng.choice([1, 0, -1], (*size, 2), p=[0.96, 0.02, 0.02])
        if not centred:
            boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        angles = rng.choice([0, 0.5, 45, 90, 200], (*size, 1)) if self.whole else rng.uniform(-100, 100, (*size, 1))
        tail = [[], [angles], [np.sin(np.radians(angles)), np.cos(np.radians(angles))]][self.shape]
        return np.concatenate([boxes, *tail], -1)

    def _level(self, rows):
        size, axes = ((rows, self.classes), "rc") if self.end_to_end else ((self.images, rows, self.classes), "nrc")
        values = self.rng.uniform(-0.2, 1, size)
        scores = self._input(np.round(values * 4) / 4 if self.tied else values, axes)
        anchored = self.coding in _ANCHORED
        centred = self.shape is j.Shape.ROTATED or self.coding in (j.Coding.CENTRE_SIZE, j.Coding.CENTRE_DELTAS)
        places = self._boxes(size, centred)
        if self.coding is j.Coding.ANGLE_APART:
            boxes, angles = self._input(places[..., :4], axes + "i"), self._input(places[..., 0, 4], "nr")
            return lambda a: j.Level(rows, self.classes, scores(a), boxes(a), angles(a))
        boxes = self._input(self.rng.normal(0, 0.2, places.shape) if anchored else places, axes + "i")
        anchors = self._input(places, axes + "i", wanted=anchored)
        varied = anchored and self.shape is j.Shape.UPRIGHT and self.chance(0.4)
        varied = varied and self.coding is not j.Coding.CORNER_OFFSETS
        variances = self._input(self.rng.uniform(0.5, 2, places.shape), axes + "i", wanted=varied)
        grid = (self.pick([0, 7]), (1.5, 2.0)) if anchored else ()
        return lambda a: j.Level(rows, self.classes, scores(a), boxes(a), anchors(a), variances(a), *grid)

    def _select(self):
        rng, size, pick = self.rng, (self.images, self.rows[0]), self.pick
        counts = rng.integers(-2, self.rows[0] + 3, self.images) // (pick([1, 2]) if self.end_to_end else 1)
        counted = self.end_to_end or (self.by_row and self.chance(0.3))
        views = (
            self._input(rng.uniform(0.3, 1, size), "nr", wanted=self.by_row and self.chance(0.2)),
            self._input(rng.integers(-1, 4, size), "nr", wanted=self.by_row and self.chance(0.2)),
            self._input(counts, "n", wanted=counted, dtype=pick([np.int32, np.int64, np.float32])),
        )
        settings = (
            pick([None, 0.0, 0.25, 0.8, tuple(rng.choice([0.1, 0.5], self.classes).tolist())]),
            pick([None, None, None, (0, self.classes - 1)]),
            pick([-1, -1, -1, 1]),
            self.chance(0.2),
            None if self.soft else pick([None, 600, 1030] if self.large else [None, None, 1, 40]),
            False,
        )
        by_label = self.grouping is j.Grouping.LABEL and settings[2] == 1  # in place of skipping a class that it lacks
        labels = (
            {"threshold": (0.1, None, 0.7, 0.3), "enabled_classes": (1, 2, 3), "label_count": 4} if by_label else {}
        )
        return lambda a: j.Select(*settings, *(view(a) for view in views), self.end_to_end)._replace(**labels)

    def _decode(self):
        pick = self.pick
        clip = j.Clip.NONE if self.shape is j.Shape.TURNED_CORNERS else pick([j.Clip.NONE, *j.Clip])
        sizes = np.c_[self.rng.uniform(50, 400, (self.images, 2)), self.rng.uniform(0.7, 1.5, self.images)]
        info = self._input(sizes, "ni", wanted=clip is not j.Clip.NONE)
        deltas, scaled = self.coding is j.Coding.DELTAS, clip in (j.Clip.TRUNCATED, j.Clip.UNSCALED)
        settings = {
            "min_size": pick([None, None, 3.0, 13.0]),
            "weights": pick([(1.0,) * 4] + [(10.0, 10.0, 5.0, 5.0)] * deltas),
            "rescale": scaled and self.chance(0.4),
            "angle_to_degrees": pick([1.0, -1.0]),
            "angle_bounds": pick([None] + [(-90.0, 90.0)] * (deltas and self.shape is j.Shape.ROTATED)),
            "clip_angle": pick([0.0, 1.0, 50.0]),
        }
        return lambda a: j.Decode(self.shape, self.coding, clip, info(a), **settings)

    def _suppress(self):
        pick, size = self.pick, (self.images, self.rows[0])
        values, dtype = self.rng.integers(-2, 5, size) * pick([1, 0.5]), pick([np.float32, np.int32, np.int64])
        labels = self._input(values, "nr", wanted=self.grouping is j.Grouping.LABEL, dtype=dtype)
        threshold = pick([-0.1, 0.0, 0.05, 0.25, 1 / 3, 0.5, 0.5, 0.7, 0.7, 0.9, 1.0])
        eta = pick([1.0, 1.0, 0.5, 0.9, 0.999]) if self.grouping is j.Grouping.ALL and not self.fast else 1.0
        settings = (eta, pick([0.1, 0.5]), pick([-1.0, 0.001, 0.3]), self.metric)
        return lambda a: j.Suppress(self.method, threshold, self.grouping, labels(a), *settings)

    def _rules(self):
        flags = [self.chance(0.4) for _ in range(5)]
        tests = [test for test in IouTest if test is not IouTest.NOT_AT_MOST or self.metric is not Metric.PROB_IOU]
        rules = Rules(self.pick([ScoreTest.ABOVE, ScoreTest.AT_LEAST, *ScoreTest]), self.pick(tests), *flags)
        return rules._replace(ties_by_class=True) if self.soft else rules._replace(zero_iou_disables=self.chance(0.3))

    def _layout(self, limit):
        placements = [j.Placement.PADDED, j.Placement.PACKED, j.Placement.TRIMMED]
        at_rank = len(self.rows) == 1 and self.grouping is not j.Grouping.CLASS
        self.placement = self.pick(placements + [j.Placement.AT_RANK] * at_rank)
        pairs = sum(self.rows) * self.classes
        capacity = pairs if limit.per_image is None or self.placement is j.Placement.AT_RANK else limit.per_image
        extras = self._input(self.rng.normal(0, 9, (self.images, self.rows[0], 11)), "nri", wanted=self.by_row)
        width = 4 if self.shape is j.Shape.UPRIGHT else 5
        outputs = [
            vectors(j.Field.BOX, width),
            scalars(j.Field.SCORE),
            j.Output(DType.INT64, (2,), (j.Column(j.Field.CLASS, 1, 1), j.Column(j.Field.ROW)), -1),
        ]
        optional = [
            scalars(j.Field.IMAGE, DType.FLOAT32),
            scalars(j.Field.COUNT, DType.INT32),
            scalars(j.Field.TOTAL, DType.INT64),
            j.Output(DType.INT32, (self.classes + 1,), (j.Column(j.Field.CLASS_COUNTS, self.classes + 1, 1),)),
            *[vectors(j.Field.EXTRAS, 11, self.pick([DType.FLOAT32, DType.INT32]), fill=-1)] * self.by_row,
            *[scalars(j.Field.LABEL, DType.INT32)] * (self.grouping is j.Grouping.LABEL),
        ]
        outputs += [optional[index] for index in self.rng.choice(len(optional), 2, replace=False)]
        by_class = self.grouping is j.Grouping.CLASS and self.chance(0.5)
        self.placeholder = capacity > 0 and self.chance(0.2)
        settings = (self.placement, capacity, tuple(outputs), by_class, self.placeholder)
        result = namedtuple("Outputs", "boxes scores indices first second")
        return lambda a: j.Layout(result, *settings, extras(a))

    def _placing(self):
        transform = self._input(self.rng.uniform(0.5, 2, (self.images, 4)), "ni", wanted=self.chance(0.2))
        size = self._input(self.rng.uniform(50, 300, (self.images, 2)), "ni", wanted=self.chance(0.2))
        to_unit = self.chance(0.1)
        return lambda a: {"clip_to_unit": to_unit, "output_transform": transform(a), "output_size": size(a)}
