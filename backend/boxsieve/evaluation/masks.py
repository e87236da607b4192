"""Labelled outlines as COCO's compressed run lengths.

pycocotools trusts its input: it reads a polygon of two points as a box, gives masks of different sizes an IoU of -1,
and needs memory in proportion to a polygon's coordinates. So all of that is checked here first.
"""

import re
from typing import Any, TypedDict

import numpy as np
from pycocotools import mask as coco_masks

from boxsieve.photos.run_lengths import decode_runs

_FARTHEST = 10  # in sides of the photo


class RunLengthMask(TypedDict):
    size: list[int]  # height and width
    counts: bytes


def mask_of(segmentation: Any, width: int, height: int) -> RunLengthMask | None:
    """Return None for an outline that is absent, malformed or of another photo's size."""
    try:
        if isinstance(segmentation, dict):
            return _from_run_lengths(segmentation, width, height)
        polygons = [each.ravel().tolist() for each in polygons_of(segmentation)]
    except (ValueError, TypeError, KeyError, OverflowError):
        return None
    if not polygons or not all(abs(x) <= _FARTHEST * max(width, height) for each in polygons for x in each):
        return None
    return coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))


def polygons_of(segmentation: Any) -> list[np.ndarray]:
    """Return those that enclose something, each as [points,2]. Some tools leave out the outer list."""
    if not isinstance(segmentation, list) or not segmentation:
        return []
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [points for part in parts if len(points := np.array(part, float).reshape(-1, 2)) >= 3]


def mask_of_box(box: Any, width: int, height: int) -> RunLengthMask:
    left, top, right, bottom = np.clip([box[0], box[1], box[0] + box[2], box[1] + box[3]], 0, (width, height) * 2)
    return coco_masks.frPyObjects([[left, top, right, top, right, bottom, left, bottom]], height, width)[0]


def _from_run_lengths(segmentation: dict[str, Any], width: int, height: int) -> RunLengthMask | None:
    counts, size = segmentation["counts"], [height, width]
    if isinstance(counts, str) and not re.fullmatch("[0-o]*[0-O]", counts):
        return None
    runs = decode_runs(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64).ravel()
    if segmentation["size"] != size or (runs < 0).any() or runs.sum(dtype=float) != width * height:
        return None
    return coco_masks.frPyObjects({"size": size, "counts": runs.tolist()}, height, width)
