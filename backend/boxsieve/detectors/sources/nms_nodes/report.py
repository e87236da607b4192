"""What a graph makes of the indices that its NonMaxSuppression node picks, learnt by trying it on a `Rig`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxsieve.detectors.graphs import trace_back
from boxsieve.detectors.sources.nms_nodes.node import computed_from
from boxsieve.detectors.sources.nms_nodes.rig import NotUnderstoodError, Rig
from boxsieve.detectors.sources.onnx_file import Samples, original_name

_ROWS_TO_FIT = 32
_LONGEST_TRY = 5000
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


class ReportColumn(NamedTuple):
    output: str
    is_padded: bool  # it has a row for each image, and does not list all images' detections together
    place: int

    def read(self, outputs: Samples) -> np.ndarray:
        """Return the first image's values."""
        return _table(outputs[self.output], self.is_padded)[:, self.place].astype(np.float64)


class NodeReport(NamedTuple):
    """Where the outputs hold a detection's values."""

    score: ReportColumn
    box: Sequence[ReportColumn]
    label: ReportColumn | None
    label_shift: int  # is added to the class
    box_map: np.ndarray  # [5,4]: from a candidate's box and a 1 to those columns
    gives_rows: bool  # with which a client can look a detection up in other outputs

    def detections(self, outputs: Samples, scores: np.ndarray) -> np.ndarray:
        """Return rows of box, score and label, best first, for the detections that have one of these scores."""
        found = self.score.read(outputs)
        rows = np.flatnonzero(np.isin(found, scores))
        labels = self.label.read(outputs)[rows] if self.label else np.zeros(len(rows))
        table = np.column_stack([*(column.read(outputs)[rows] for column in self.box), found[rows], labels])
        return table[np.argsort(-found[rows])]


def read_report(rig: Rig, boxes: str, labels: int) -> NodeReport:
    """`boxes` [N,R,4] is the tensor that the outputs' boxes come from, and `labels` the number of classes."""
    columns, score, seen, known = list[ReportColumn](), None, list[np.ndarray](), list[np.ndarray]()
    while sum(map(len, seen)) < _ROWS_TO_FIT:
        pairs, scores = rig.candidates(7 if rig.images == 8 else 8, range(rig.classes))
        feeds = rig.feeds(pairs, scores, labels)
        outputs = rig.run(feeds, [*rig.outputs, boxes], pairs)
        columns = columns or _columns(rig, outputs)
        score = score or next((each for each in columns if np.isin(each.read(outputs)[:1], scores).any()), None)
        if score is None or not (rows := np.flatnonzero(np.isin(score.read(outputs), scores))).size:
            raise NotUnderstoodError("changes or drops the scores after the node, or computes them again there")
        if any(len(each.read(outputs)) <= rows[-1] for each in columns):
            raise NotUnderstoodError("has outputs of different lengths")
        classes, places = pairs[(score.read(outputs)[rows, None] == scores).argmax(1)].T
        classes = feeds[rig.label_root].reshape(-1)[places] if rig.label_root else classes
        seen.append(np.column_stack([each.read(outputs)[rows] for each in columns]))
        known.append(np.column_stack([classes, places, outputs[boxes][0, places]]))
    assert score is not None
    values, (classes, places, *_) = dict(zip(columns, np.vstack(seen).T, strict=True)), np.vstack(known).T

    shifts = {each: x[0] - classes[0] for each, x in values.items() if np.ptp(x - classes) == 0 and x[0] % 1 == 0}
    label = max(shifts, key=shifts.__getitem__, default=None)
    rest = [
        each for each, x in values.items() if each != score and each not in shifts and np.ptp(x) and any(x != places)
    ]
    if len(rest) != 4 or (label is None and labels > 1) or (label and shifts[label] < 0):
        names = ", ".join(dict.fromkeys(repr(original_name(each.output)) for each in rest or [score]))
        raise NotUnderstoodError(
            f"gives other values than a box, a score and the class in {names}, "
            "or has the class neither from the node nor from a tensor of its own"
        )
    _refuse_filters(rig, [score, *rest])
    box_map = linear_map(np.vstack(known)[:, 2:], np.column_stack([values[each] for each in rest]), precision(rig))
    if box_map is None:
        raise NotUnderstoodError("changes the boxes after the node by more than a scale and a shift")
    gives_rows = any(np.array_equal(x, places) for x in values.values())
    return NodeReport(score, rest, label, int(shifts[label]) if label else 0, box_map, gives_rows)


def read_limit(rig: Rig, report: NodeReport, per_class: int) -> tuple[int | None, bool]:
    """Return the most detections that an image gets, if the graph limits them, and whether those are the best."""
    each = max(min(per_class, rig.rows, _LONGEST_TRY // rig.classes + 1), 1)
    pairs = np.argwhere(np.ones((rig.classes, each), bool))
    scores = 0.6 + 0.39 * (pairs[:, 0] + 1 - pairs[:, 1] / each) / rig.classes  # the last class is the best
    kept = report.score.read(rig.run(rig.feeds(pairs, scores), rig.outputs, pairs))
    kept = kept[kept > 0.5]
    if not 0 < len(kept) < len(pairs):
        return None, True
    return len(kept), bool(kept.min() >= np.sort(scores)[-len(kept)] - 1e-3)


def precision(rig: Rig) -> float:
    return 1e-2 if any(rig.real[name].dtype == np.float16 for name in rig.roots) else 1e-4


def linear_map(given: np.ndarray, results: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Return M with `results = [given, 1] @ M`, if there is one. Factors close to a half are taken as that."""
    factors = np.linalg.lstsq(np.column_stack([given, np.ones(len(given))]), results, rcond=None)[0][:-1]
    halves = np.round(2 * factors) / 2
    factors = np.where(np.abs(factors - halves) < tolerance * np.abs(factors).max(), halves, factors)
    rest, slack = results - given @ factors, tolerance * np.abs(results).max()
    if np.ptp(rest, axis=0).max() > slack:
        return None
    return np.vstack([factors, np.where(np.abs(rest.mean(0)) < slack / 10, 0, rest.mean(0))])


def _table(value: np.ndarray, is_padded: bool) -> np.ndarray:
    value = np.atleast_1d(value[0] if is_padded else value)
    return value.reshape(len(value), math.prod(value.shape[1:]))


def _columns(rig: Rig, outputs: Samples) -> list[ReportColumn]:
    """Counts have one row, and are left out."""
    columns = []
    for name in rig.outputs:
        is_padded = outputs[name].shape[:1] == (rig.images,)
        rows, width = _table(outputs[name], is_padded).shape
        columns += [ReportColumn(name, is_padded, place) for place in range(width) if rows > 1]
    return columns


def _refuse_filters(rig: Rig, columns: Sequence[ReportColumn]) -> None:
    """No number of tries would find a threshold that only few detections miss."""
    graph = rig.file.graph
    nodes, _ = trace_back(graph, [each.output for each in columns], {rig.selected, *rig.roots})
    picked, values = computed_from(graph, [rig.selected]), set(rig.roots)
    for node in nodes:
        if node.op_type != "Shape" and not values.isdisjoint(node.input):
            if node.op_type in _COMPARISONS and node.output[0] in picked:
                raise NotUnderstoodError(f"filters the detections after the node, with {node.op_type}")
            values.update(node.output)
