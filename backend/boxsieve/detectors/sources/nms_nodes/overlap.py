"""How the boxes that a NonMaxSuppression node compares differ from those that its graph returns."""

from typing import NamedTuple

import numpy as np
import onnx

from boxsieve.detectors.graphs import attributes_of
from boxsieve.detectors.sources.nms_nodes.node import SWAPPED_AXES
from boxsieve.detectors.sources.nms_nodes.report import NodeReport, linear_map, precision
from boxsieve.detectors.sources.nms_nodes.rig import NotUnderstoodError, Rig

_TO_CORNERS = {
    "xyxy": np.eye(4),
    "yxyx": np.eye(4)[list(SWAPPED_AXES)],
    "cxcywh": np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
}
_NO_PAIRS = np.zeros((0, 2), np.int64), np.zeros(0)
_ROWS_TO_FIT = 32


class Overlap(NamedTuple):
    to_corners: np.ndarray  # [4,4]: from the outputs' boxes to x1, y1, x2, y2
    plus_one: bool  # the node's boxes are a pixel larger, as for Paddle's `normalized=False`
    labels_apart: bool  # they are moved apart by label, as in YOLOv7


def read_overlap(rig: Rig, node: onnx.NodeProto, boxes: str, report: NodeReport) -> Overlap:
    """A scale or a shift of an axis changes no IoU, so the operator may compare the returned boxes."""
    tries = [rig.feeds(*_NO_PAIRS) for _ in range(-(-_ROWS_TO_FIT // rig.rows))]
    runs = [rig.run(feeds, [boxes, rig.boxes]) for feeds in tries]
    candidates, compared = (np.vstack([run[name][0] for run in runs]).astype(float) for name in (boxes, rig.boxes))
    as_corners = _TO_CORNERS["cxcywh" if attributes_of(node).get("center_point_box") else "xyxy"]
    returned, tolerance = candidates @ report.box_map[:4] + report.box_map[4], precision(rig)
    given = rig.file.source.box_format
    for to_corners in [_TO_CORNERS[each] for each in ([given] if given else ["xyxy", "cxcywh"])]:
        for axes in (_TO_CORNERS["xyxy"], _TO_CORNERS["yxyx"]):
            found = linear_map(returned @ to_corners, compared @ as_corners @ axes, tolerance)
            if found is None:
                continue
            scales, growth = np.tile(np.diag(found)[:2], 2), found[4, 2:] - found[4, :2]
            slack = tolerance * np.abs(compared).max() / 10
            plus_one = np.allclose(growth, 1, atol=0.1) and bool((scales == 1).all())
            is_scaled = np.allclose(found[:4], np.diag(scales), rtol=10 * tolerance, atol=0) and scales.min() > 0
            if is_scaled and (plus_one or np.abs(growth).max() <= slack):
                apart = _label_step(rig, tries[0]) @ as_corners @ axes / scales
                return Overlap(to_corners, plus_one, _keeps_labels_apart(rig, apart))
    raise NotUnderstoodError(f"returns other boxes than the node compares{f', read as {given}' if given else ''}")


def _label_step(rig: Rig, feeds: dict[str, np.ndarray]) -> np.ndarray:
    """Return how far one label moves a box of the node."""
    if rig.label_root is None:
        return np.zeros(4)
    canvas = rig.file.canvas  # torchvision's step is the largest coordinate, so let the boxes reach the far edge
    growth = 2 * max(canvas.width, canvas.height) / min(canvas.width, canvas.height)
    feeds = feeds | {x: (feeds[x] * growth).astype(feeds[x].dtype) for x in rig.roots if x != rig.label_root}
    relabelled = feeds | {rig.label_root: feeds[rig.label_root] + 1}
    before, after = (rig.run(each, [rig.boxes])[rig.boxes][0, 0].astype(float) for each in (feeds, relabelled))
    return np.asarray(after - before)


def _keeps_labels_apart(rig: Rig, step: np.ndarray) -> bool:
    canvas = rig.file.canvas
    sides = (1, 1) if canvas.normalized_boxes else (canvas.width, canvas.height)
    if step.any() and (np.abs(step[:2]) < 0.99 * np.array(sides)).all():
        raise NotUnderstoodError("moves the boxes by their label, but by less than the input's size")
    return bool(step.any())
