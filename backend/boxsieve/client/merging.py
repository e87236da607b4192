"""The detections in a photo's views as one answer, in the photo's pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import boxsieve
from boxsieve.client.detections import Detections
from boxsieve.client.tiles import Crop
from boxsieve.photos.run_lengths import decode_runs, encode_edges

_SAME_OBJECT = 0.5  # two boxes of a class that overlap more
_CUT_MARGIN = 0.02  # of a tile's side: a detector ends a fragment's box a little short of the border
_CUT_WEIGHT = 0.25  # a fragment often outscores its whole object, but should not lose to any faint box around it


def merge_views(views: Sequence[Crop], found: Sequence[Detections], size: tuple[int, int]) -> Detections:
    joined = _joined([_in_photo(each, view, size) for view, each in zip(views, found, strict=True)])
    view_of = np.repeat(np.arange(len(views)), [len(each) for each in found])
    rows = _kept_rows(joined, np.array(views)[view_of, :4])
    kept = joined[rows]
    if kept.run_lengths is None:
        return kept
    masks = zip(kept.run_lengths, view_of[rows], strict=True)
    return replace(kept, run_lengths=[_mask_in_photo(counts, views[view], size) for counts, view in masks])


def _kept_rows(found: Detections, frames: np.ndarray) -> np.ndarray:
    """Return the rows to keep, best first. `frames` [K,4] holds the view that each was found in.

    A box at its tile's border may be a fragment, and goes if it lies mostly within a better one. Any other box is a
    whole object, such as a child in front of an adult, and only gives way to one of about its size.
    """
    is_cut = _touches_a_cut(found, frames)
    ranks = np.where(is_cut, found.scores * np.float32(_CUT_WEIGHT), found.scores)
    uncovered = boxsieve.batched_nms(found.boxes, ranks, found.class_ids, _SAME_OBJECT, metric="ios")
    rows = np.union1d(uncovered, np.flatnonzero(~is_cut))
    if found.corners is None:
        kept = boxsieve.batched_nms(found.boxes[rows], ranks[rows], found.class_ids[rows], _SAME_OBJECT)
    else:  # the boxes around slanted neighbours overlap, where the objects do not
        boxes, classes = _as_rotated(found.corners[rows]), found.class_ids[rows]
        kept = boxsieve.nms_rotated(boxes, ranks[rows], _SAME_OBJECT, classes, unit="radians", clockwise=True)
    return rows[kept][np.argsort(-found.scores[rows[kept]], kind="stable")]


def _touches_a_cut(found: Detections, frames: np.ndarray) -> np.ndarray:
    """The photo's own edges cut nothing off that another view could show."""
    starts, ends = frames[:, :2], frames[:, 2:]
    margins = _CUT_MARGIN * (ends - starts)
    at_start = (found.boxes[:, :2] < starts + margins) & (starts > 0)
    at_end = (found.boxes[:, 2:] > ends - margins) & (ends < (found.width, found.height))
    return (at_start | at_end).any(axis=1)


def _as_rotated(corners: np.ndarray) -> np.ndarray:
    along, across = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 1]
    sizes_and_angles = np.hypot(*along.T), np.hypot(*across.T), np.arctan2(along[:, 1], along[:, 0])
    return np.column_stack([corners.mean(axis=1), *sizes_and_angles])


def _in_photo(found: Detections, view: Crop, size: tuple[int, int]) -> Detections:
    """Masks stay in the view's pixels until it is known which are kept."""

    def moved(points: np.ndarray) -> np.ndarray:
        return points * np.float32(view.factor) + np.array(view[:2], np.float32)

    boxes, keypoints = moved(found.boxes.reshape(-1, 2, 2)), found.keypoints
    if view.factor > 1:  # its last pixels reach past the photo
        boxes = np.where(found.boxes.reshape(-1, 2, 2) == view.size, np.array(size, np.float32), boxes)
    if keypoints is not None:
        keypoints = np.concatenate([moved(keypoints[..., :2]), keypoints[..., 2:]], axis=2)
    corners = None if found.corners is None else moved(found.corners)
    return replace(
        found, width=size[0], height=size[1], boxes=boxes.reshape(-1, 4), keypoints=keypoints, corners=corners
    )


def _joined(parts: Sequence[Detections]) -> Detections:
    """What has no row for each detection is that of the first view, the whole photo."""
    arrays = ("boxes", "scores", "class_ids", "keypoints", "corners")
    first, joined = parts[0], dict[str, Any]()
    for name in (*arrays, "labels", "run_lengths"):
        if getattr(first, name) is not None:
            values = [getattr(part, name) for part in parts]
            joined[name] = np.concatenate(values) if name in arrays else [row for rows in values for row in rows]
    shared = [name for name in first.attributes if all(name in part.attributes for part in parts)]
    joined["attributes"] = {name: np.concatenate([part.attributes[name] for part in parts]) for name in shared}
    return replace(first, **joined)


def _mask_in_photo(counts: bytes, view: Crop, size: tuple[int, int]) -> bytes:
    """Move and enlarge a mask by its edges, so that it never exists as pixels."""
    (width, height), (view_width, view_height) = size, view.size
    edges = np.cumsum(decode_runs(counts))
    edges = edges[: len(edges) // 2 * 2]
    # A run that goes on in the next column becomes two.
    seams = np.arange(1, view_width) * view_height
    seams = seams[(np.searchsorted(edges, seams, "left") % 2 == 1) & (np.searchsorted(edges, seams, "right") % 2 == 1)]
    starts, ends = np.sort(np.concatenate([edges, seams, seams])).reshape(-1, 2).T
    columns, tops = np.divmod(starts, view_height)
    spans = np.minimum(view.top + view.factor * np.stack([tops, tops + ends - starts], axis=1), height)
    xs = view.left + view.factor * columns[:, None] + np.arange(view.factor)
    places = (xs[..., None] * height + spans[:, None])[xs < width]
    return encode_edges(np.sort(places, axis=None), width * height)
