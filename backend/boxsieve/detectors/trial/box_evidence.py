"""What a head's boxes say against the way it was described. Each test looks at all boxes, whatever they score."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from boxsieve.detectors.pipeline import Claims, Pipeline
from boxsieve.detectors.sources import grids
from boxsieve.detectors.trial.candidates import Candidates
from boxsieve.steps.canvas import Canvas

_NEGATIVE_SHARE = 0.25  # a trained head gives a few such boxes, where it sees nothing
_NEARLY_ALL = 0.95
_MANY_BOXES = 32  # fewer may be finished detections, which can lie anywhere
_CORNER = 1 / 8  # of the canvas: boxes that are counted in cells reach this far
_LARGEST_FRACTION = 2
_FAR_OUTSIDE = 4  # times the canvas
_UNRELATED, _RELATED, _ALIKE = 0.3, 0.5, 0.8  # correlations
_MOST_ANCHORS = 9  # per cell
_UNDECODED = "They are probably not decoded yet: pass --layout yolox for YOLOX, or decode them with --head FILE.py"
_IN_THE_HEAD = "With --head, decode() must return x1, y1, x2, y2 in the canvas's pixels"


def about_boxes(
    candidates: Candidates, pipeline: Pipeline, boxes_in_another_photo: Callable[[], np.ndarray]
) -> str | None:
    """Return a contradiction, with its likely cause. Without claims, only the boxes' units are in doubt."""
    claims, canvas, rows = pipeline.claims, pipeline.canvas, candidates.boxes
    is_finite = np.isfinite(rows).all(1)
    if claims and len(rows) and not is_finite.any():
        return "none of its boxes is finite: check --layout, --pixel-range, --mean and --std"
    boxes = rows[is_finite & rows.any(1)]  # rows of zeros are padding
    if not len(boxes):
        return None
    if claims and (doubt := _negative_sizes(boxes, claims)):
        return doubt

    side = candidates.extent if canvas.photo_boxes or canvas.normalized_boxes else max(canvas.height, canvas.width)
    doubt = _in_a_corner(boxes, side, canvas, claims)
    if claims:
        doubt = doubt or _outside(boxes, side, canvas, claims) or _corners_as_sizes(boxes, side, claims)
    if doubt:
        return None if np.array_equal(rows, boxes_in_another_photo(), equal_nan=True) else doubt
    if claims is None or claims.layout == "yolox":  # export itself puts that layout's boxes in their cells
        return None
    return _off_the_grid(candidates, canvas, claims, boxes_in_another_photo)


def _centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _negative_sizes(boxes: np.ndarray, claims: Claims) -> str | None:
    share = (boxes[:, 2:] < boxes[:, :2]).any(1).mean()
    if share <= _NEGATIVE_SHARE:
        return None
    are_sizes = claims.box_format != "cxcywh" and (boxes[:, 2:] >= 0).mean() > _NEARLY_ALL
    cause = "They may be centres and sizes: pass --box-format cxcywh" if are_sizes else _UNDECODED
    return _explained(f"{share:.0%} of its boxes have a negative width or height", cause, claims)


def _in_a_corner(boxes: np.ndarray, side: float, canvas: Canvas, claims: Claims | None) -> str | None:
    if not canvas.normalized_boxes and np.abs(boxes).max() <= min(_LARGEST_FRACTION, _CORNER * side):
        cause = "They look like fractions of the input: pass --box-units normalized"
    elif claims and len(boxes) >= _MANY_BOXES and _share_within(boxes, _CORNER * side) > _NEARLY_ALL:
        cause = _UNDECODED
    else:
        return None
    return _explained("its boxes crowd into the top left corner", cause, claims)


def _outside(boxes: np.ndarray, side: float, canvas: Canvas, claims: Claims) -> str | None:
    """Pixels that are scaled to the canvas a second time."""
    if not (canvas.normalized_boxes or claims.has_own_head) or _share_within(boxes, _FAR_OUTSIDE * side) >= 0.5:
        return None
    return _explained("most of its boxes lie far outside", "They look like pixels: pass --box-units pixels", claims)


def _share_within(boxes: np.ndarray, reach: float) -> float:
    return float((np.abs(_centres(boxes)) < reach).all(1).mean())


def _corners_as_sizes(boxes: np.ndarray, side: float, claims: Claims) -> str | None:
    """x1, y1, x2, y2 that are read as a centre and a size give boxes that grow towards the bottom right."""
    centres, sizes = _centres(boxes), boxes[:, 2:] - boxes[:, :2]
    if len(boxes) < _MANY_BOXES or (sizes >= centres).all(1).mean() < _NEARLY_ALL or centres.std(0).max() < side / 10:
        return None
    if min(grids.correlation(centres[:, axis], sizes[:, axis]) for axis in (0, 1)) < _RELATED:
        return None
    cause = "They are probably corners: pass --box-format xyxy, --layout rows, or for a YOLO head --head FILE.py"
    return _explained("its boxes grow with their distance from the top left corner", cause, claims)


def _off_the_grid(
    candidates: Candidates, canvas: Canvas, claims: Claims, boxes_in_another_photo: Callable[[], np.ndarray]
) -> str | None:
    """A head with a row for each cell of a feature pyramid has each box near its cell, unless it sorts its rows."""
    rows, best = candidates.boxes, candidates.scores.max(1)
    orders = list(_cell_centres(len(rows), canvas))
    if not orders or canvas.resize == "fit" or (np.diff(best) <= 0).all():
        return None
    centres = _centres(np.nan_to_num(rows, posinf=0, neginf=0))
    if max(_agreement(centres, cells) for cells in orders) > _UNRELATED:
        return None
    others = boxes_in_another_photo()
    if others.shape != rows.shape or np.array_equal(rows, others, equal_nan=True):
        return None
    if max(_agreement(centres, cells[:, ::-1]) for cells in orders) > _ALIKE:
        cause = f"Pass --box-format {'xyxy' if claims.box_format == 'yxyx' else 'yxyx'}, or reorder them with --head"
        return _explained("its boxes have x and y swapped against their place in the grid", cause, claims)
    size = (1, 1) if canvas.normalized_boxes else (canvas.width, canvas.height)
    are_inside = ((centres >= 0) & (centres <= size)).all(1).mean() > _NEARLY_ALL
    if are_inside and _agreement(centres, _centres(np.nan_to_num(others, posinf=0, neginf=0))) > _ALIKE:
        return None  # they keep their places, in an order that is not known here
    return _explained("its boxes ignore their place in the grid", _UNDECODED, claims)


def _explained(finding: str, cause: str, claims: Claims | None) -> str:
    return f"{finding}. {_IN_THE_HEAD if claims and claims.has_own_head else cause}"


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    return min(grids.correlation(first[:, axis], second[:, axis]) for axis in (0, 1))


def _cell_centres(rows: int, canvas: Canvas) -> Iterator[np.ndarray]:
    """Yield each row's place, for every usual order of levels and anchors that has this many rows."""
    for strides in grids.STRIDES:
        levels = [grids.level_cells(canvas.height, canvas.width, stride) for stride in strides]
        anchors, rest = divmod(rows, sum(map(len, levels)))
        if rest or not 1 <= anchors <= _MOST_ANCHORS:
            continue
        places = [(cells[:, :2] + 0.5) * cells[:, 2:] for cells in levels]
        by_cell, by_anchor = [x.repeat(anchors, 0) for x in places], [np.tile(x, (anchors, 1)) for x in places]
        for each, direction in itertools.product((by_cell, by_anchor), (1, -1)):
            yield np.vstack(each[::direction])
