"""Export's check that an operator gives the detections of the NonMaxSuppression node and the graph that it replaces."""

import dataclasses

import numpy as np

from boxsieve.detectors.sources.nms_nodes.node import Replacement
from boxsieve.detectors.sources.nms_nodes.overlap import Overlap
from boxsieve.detectors.sources.nms_nodes.report import NodeReport, precision
from boxsieve.detectors.sources.nms_nodes.rig import NotUnderstoodError, Rig
from boxsieve.detectors.sources.onnx_file import Samples
from boxsieve.ops import OPERATORS
from boxsieve.ops.operator import run_alone
from boxsieve.ops.overrides import Overrides
from boxsieve.steps.canvas_config import IMAGES

_CLASSES_PER_TRY, _CANDIDATES, _FEWEST_TRIES = 4, 48, 4
_IOU_SLACK = 0.003  # boxes that were moved apart by label have lost digits


def check_agreement(
    rig: Rig, report: NodeReport, overlap: Overlap, new: Replacement, threshold: float | None, labels: int, limit: int
) -> None:
    """Try overlapping boxes of every class, within and beyond the canvas, with scores down to the threshold."""
    served = dataclasses.replace(rig.file, model=new.file.model)
    iou = next(new.parameters[key] for key in ("iou_threshold", "iou_thres", "nms") if key in new.parameters)
    canvas, floor = rig.file.canvas, max(threshold or 0.0, 0.0)
    edges = np.tile((1, 1) if canvas.normalized_boxes else (canvas.width, canvas.height), 2)
    for index in range(max(-(-rig.classes // _CLASSES_PER_TRY), _FEWEST_TRIES)):
        classes = np.unique((index * _CLASSES_PER_TRY + np.arange(_CLASSES_PER_TRY)) % rig.classes).tolist()
        pairs, scores = rig.candidates(min(_CANDIDATES, limit), classes, floor)
        feeds = rig.feeds(pairs, scores, labels, anywhere=True)
        selected = rig.run(feeds, [rig.selected])[rig.selected]
        picked = selected[(selected[:, 0] == 0) & np.isin(selected[:, 1:] @ (rig.rows, 1), pairs @ (rig.rows, 1)), 1:]
        if len(picked) < 2:  # Paddle's graphs fail on a single detection
            continue
        expected = report.detections(rig.run(feeds, rig.outputs, picked), scores)
        _check_photo_sizes(rig, report, feeds, picked, scores)
        expected[:, :4] = (expected[:, :4] @ overlap.to_corners).clip(0, edges)
        inputs = served.run(feeds, new.inputs)
        for bound in np.clip([iou, iou - _IOU_SLACK, iou + _IOU_SLACK], 0, 1).tolist():
            found = _detections(new, inputs, Overrides(floor, bound))
            found[:, :4] = found[:, :4].clip(0, edges)
            same_rows = np.array_equal(found[:, 4:], expected[:, 4:])
            if same_rows and np.allclose(found, expected, rtol=0, atol=precision(rig) * edges.max()):
                break
        else:
            raise NotUnderstoodError("drops or changes some of the detections after the node")


def _detections(new: Replacement, inputs: Samples, overrides: Overrides) -> np.ndarray:
    arguments = {**inputs, **new.parameters}
    arguments.pop("default_score_threshold", None)  # the server's, which it too passes as an override
    result = run_alone(OPERATORS[new.operator].prepare(arguments, overrides=overrides))
    rows = np.column_stack([result.detection_boxes[0], result.detection_scores[0], result.detection_classes[0]])
    return rows[: result.num_detections[0, 0]]


def _check_photo_sizes(rig: Rig, report: NodeReport, feeds: Samples, picked: np.ndarray, scores: np.ndarray) -> None:
    """Where the graph takes its boxes to the photo after the node, the server does that in its place."""
    if not rig.file.further_inputs:
        return
    canvas = rig.file.canvas
    doubled = rig.file.noise(canvas, (2 * canvas.width, 2 * canvas.height))
    del doubled[IMAGES]
    usual, large = (report.detections(rig.run(each, rig.outputs, picked), scores) for each in (feeds, feeds | doubled))
    inside = ((usual[:, :4] > 0) & (usual[:, :4] < 0.99 * min(canvas.width, canvas.height))).all(1)
    for scale in (1,) if canvas.photo_boxes else (1, 2):
        if large.shape == usual.shape and np.allclose(large[inside], usual[inside] * ([scale] * 4 + [1, 1]), 1e-2):
            return
    raise NotUnderstoodError("uses the photo's size after the node for more than to scale the boxes to it")
