"""COCO's figures, by pycocotools.

Each is a mean over the classes that have objects, so the classes are scored one at a time, each on only the photos
where it is labelled or detected. That gives the figures of one run over all, and a table by class besides.
"""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

IouType = Literal["bbox", "segm", "keypoints"]
Figures = dict[str, float | None]  # None where no object counts, as for a size that none has
Row = dict[str, Any]  # an object or a detection, with COCO's keys

COCO_SIGMAS: list[float] = Params("keypoints").kpt_oks_sigmas.tolist()
_FOR_REGIONS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_FOR_KEYPOINTS = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")


def most_counted(overlap: IouType) -> int:
    """How many detections of one class count in a photo."""
    return max(Params(overlap).maxDets)


def class_figures(objects: list[Row], detections: list[Row], overlap: IouType, sigmas: Sequence[float] = ()) -> Figures:
    """Score one class. The rows are consumed."""
    photos = [{"id": id} for id in {row["image_id"] for row in objects + detections}]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools reports its progress there
        evaluation = COCOeval(_indexed(objects, photos), _indexed(detections, photos), overlap)
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    names = _FOR_KEYPOINTS if overlap == "keypoints" else _FOR_REGIONS
    return {name: None if value < 0 else value for name, value in zip(names, evaluation.stats.tolist(), strict=True)}


def mean_figures(by_class: Iterable[Figures]) -> Figures:
    rows = list(by_class)
    columns = {name: [value for row in rows if (value := row[name]) is not None] for name in rows[0]}
    return {name: float(np.mean(values)) if values else None for name, values in columns.items()}


def _indexed(rows: list[Row], photos: list[Row]) -> COCO:
    """Unlike `loadRes`, this takes an empty list."""
    for number, row in enumerate(rows, 1):  # an id of 0 would mean "not matched"
        row |= {"id": number, "category_id": 1}
    index = COCO()
    # The sizes serve only to draw polygons, and every mask here is drawn already.
    images = [photo | {"width": 0, "height": 0} for photo in photos]
    index.dataset = {"images": images, "annotations": rows, "categories": [{"id": 1}]}
    index.createIndex()
    return index
