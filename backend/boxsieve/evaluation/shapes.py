"""What can be compared: boxes, masks, oriented boxes and keypoints. Each says how pycocotools gets to see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from boxsieve.client import Detections
from boxsieve.evaluation.coco_figures import COCO_SIGMAS, IouType, Row
from boxsieve.evaluation.labels import Annotation, LabelledPhoto
from boxsieve.evaluation.masks import mask_of, mask_of_box

_BODY_SHARE_OF_BOX = 0.53  # what xtcocotools and Ultralytics take for the area of a pose that has no mask


class PhotoAnswer(NamedTuple):
    photo: LabelledPhoto
    annotations: Sequence[Annotation]  # in pixels
    found: Detections

    def result(self, row: int) -> Row:
        """Return one detection with COCO's keys, but for the ids."""
        found = self.found
        left, top, right, bottom = found.boxes[row].tolist()
        result: Row = {"score": found.scores[row].item(), "bbox": [left, top, right - left, bottom - top]}
        if found.run_lengths is not None:
            result["segmentation"] = {"size": [found.height, found.width], "counts": found.run_lengths[row].decode()}
        if found.keypoints is not None:
            result["keypoints"] = found.keypoints[row].ravel().tolist()
        if found.corners is not None:
            result["corners"] = found.corners[row].ravel().tolist()
        return result


class Boxes:
    name = "boxes"
    overlap: IouType = "bbox"
    sigmas: Sequence[float] = ()

    def labelled(self, annotation: Annotation, answer: PhotoAnswer) -> Row | None:
        """Return None if the object is labelled without this shape."""
        return {"bbox": list(annotation.box), "area": _area(annotation, answer), "iscrowd": annotation.is_crowd}

    def ignored(self, annotation: Annotation, answer: PhotoAnswer) -> Row:
        """Return such an object as a crowd, on which a detection is neither right nor wrong."""
        return {"bbox": list(annotation.box), "area": 0, "iscrowd": True}

    def detected(self, answer: PhotoAnswer, row: int) -> Row:
        result = answer.result(row)
        return result | {"area": result["bbox"][2] * result["bbox"][3]}  # as `loadRes` does with a saved file


class Masks(Boxes):
    name = "masks"
    overlap = "segm"

    def labelled(self, annotation: Annotation, answer: PhotoAnswer) -> Row | None:
        if (mask := mask_of(annotation.segmentation, answer.found.width, answer.found.height)) is None:
            return None
        return {"segmentation": mask, "area": annotation.area or coco_masks.area(mask), "iscrowd": annotation.is_crowd}

    def ignored(self, annotation: Annotation, answer: PhotoAnswer) -> Row:
        mask = mask_of_box(annotation.box, answer.found.width, answer.found.height)
        return super().ignored(annotation, answer) | {"segmentation": mask}


class Corners(Masks):
    """COCO has no oriented boxes, so both sides' are filled and compared as masks."""

    name = "corners"

    def labelled(self, annotation: Annotation, answer: PhotoAnswer) -> Row | None:
        return super().labelled(annotation, answer) if _is_quadrangle(annotation.segmentation) else None

    def detected(self, answer: PhotoAnswer, row: int) -> Row:
        result, size = answer.result(row), (answer.found.width, answer.found.height)
        mask = mask_of(result["corners"], *size) or mask_of_box((0, 0, 0, 0), *size)
        return {"score": result["score"], "segmentation": mask, "area": coco_masks.area(mask)}


class Keypoints(Boxes):
    name = "keypoints"
    overlap = "keypoints"

    def __init__(self, points: int, sigmas: Sequence[float] | None) -> None:
        """Without `sigmas`, 17 points get COCO's, and any other number the same for each, as in Ultralytics."""
        self.points = points
        self.sigmas = sigmas or (COCO_SIGMAS if points == len(COCO_SIGMAS) else [1 / points] * points)

    def labelled(self, annotation: Annotation, answer: PhotoAnswer) -> Row | None:
        if (keypoints := annotation.keypoints) is None or len(keypoints) != self.points:
            return None
        return {
            "bbox": list(annotation.box),
            "area": _area(annotation, answer, _BODY_SHARE_OF_BOX),
            "iscrowd": annotation.is_crowd,
            "keypoints": keypoints.ravel(),
            "num_keypoints": np.count_nonzero(keypoints[:, 2] > 0),
        }

    def ignored(self, annotation: Annotation, answer: PhotoAnswer) -> Row:
        unlabelled = {"keypoints": np.zeros(3 * self.points), "num_keypoints": 0, "iscrowd": annotation.is_crowd}
        return super().ignored(annotation, answer) | unlabelled  # as COCO has people too small to label


def _area(annotation: Annotation, answer: PhotoAnswer, share_of_box: float = 1) -> float:
    """COCO's is that of the mask. It sorts objects into sizes, and scales a keypoint's distance."""
    if annotation.area:
        return annotation.area
    mask = mask_of(annotation.segmentation, answer.found.width, answer.found.height)
    return annotation.box[2] * annotation.box[3] * share_of_box if mask is None else float(coco_masks.area(mask))


def _is_quadrangle(segmentation: Any) -> bool:
    """Some tools repeat the first corner at the end."""
    try:
        return len(np.unique(np.reshape(np.array(segmentation, float), (-1, 2)), axis=0)) == 4
    except (ValueError, TypeError):
        return False
