"""What a detector found in one photo."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from boxsieve.client.description import Classifier
from boxsieve.client.drawing import Classification, Detection, draw_detections
from boxsieve.client.inputs import PhotoLike, read_photo
from boxsieve.core.errors import BadTypeError, BadValueError, import_extra
from boxsieve.photos.run_lengths import decode_patch


@dataclass(frozen=True, eq=False)
class Detections:
    """K objects, best first, in the pixels of the upright photo. What the model does not give is None.

    Iterating gives a `Detection` for each. Indexing with a mask, a slice or indices gives those `Detections`.
    """

    width: int
    height: int
    boxes: np.ndarray  # [K,4]: x1, y1, x2, y2
    scores: np.ndarray  # [K]
    class_ids: np.ndarray  # [K]
    labels: list[str]  # a class without a name has its id
    keypoints: np.ndarray | None = None  # [K,P,3]: x, y, confidence
    corners: np.ndarray | None = None  # [K,4,2]
    run_lengths: list[bytes] | None = None  # COCO's compressed counts
    revision: int = 1  # of the model that answered
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # X: [K,...] of each further output detection_X
    outputs: dict[str, np.ndarray] = field(default_factory=dict)  # any other output, as the model gave it for the photo
    classifiers: tuple[Classifier, ...] = field(default=(), repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        columns = (self.labels, self.class_ids, self.scores, self.boxes, self.keypoints, self.corners, self.run_lengths)
        plain = (each.tolist() if isinstance(each, np.ndarray) else each or [None] * len(self) for each in columns)
        for row, values in enumerate(zip(*plain, strict=True)):
            attributes = {name: rows[row, ...].tolist() for name, rows in self.attributes.items()}
            classified = {name: best for name, rows in self.classified.items() if (best := rows[row])}
            yield Detection._make((*values, attributes or None, classified or None))

    def __getitem__(self, which: Any) -> Self:
        if isinstance(which, bool | np.bool_):  # as from comparing `labels`, which is a list
            raise BadTypeError("rows", f"expected a mask, got {which}: for a label, use np.isin(found.labels, name)")
        rows = np.atleast_1d(np.arange(len(self))[which])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            labels=[self.labels[row] for row in rows],
            keypoints=None if self.keypoints is None else self.keypoints[rows],
            corners=None if self.corners is None else self.corners[rows],
            run_lengths=None if self.run_lengths is None else [self.run_lengths[row] for row in rows],
            attributes={name: values[rows] for name, values in self.attributes.items()},
        )

    @functools.cached_property
    def classified(self) -> dict[str, list[Classification | None]]:
        """For each attached network with class names, each object's best class, or None where it did not run."""
        return {
            each.name: [_best(each, *row) for row in zip(self.class_ids, self.attributes[each.name], strict=True)]
            for each in self.classifiers
            if each.name in self.attributes
        }

    @functools.cached_property
    def masks(self) -> np.ndarray | None:
        """[K,H,W] booleans, decoded on first use."""
        if self.run_lengths is None:
            return None
        masks = np.zeros((len(self), self.height, self.width), bool)
        for mask, counts in zip(masks, self.run_lengths, strict=True):
            patch, left = decode_patch(counts, self.height)
            mask[:, left : left + patch.shape[1]] = patch
        return masks

    def as_json(self) -> dict[str, Any]:
        """Return what a line of `boxsieve detect --json` holds, but for the photo's name."""
        rows = [{key: value for key, value in each._asdict().items() if value is not None} for each in self]
        for row in rows:
            if "mask" in row:
                row["mask"] = {"size": [self.height, self.width], "counts": row["mask"].decode()}
            if "attributes" in row:
                row["attributes"] = _as_json(row["attributes"])
            if "classified" in row:
                row["classified"] = {name: best._asdict() for name, best in row["classified"].items()}
        line = {"width": self.width, "height": self.height, "revision": self.revision, "detections": rows}
        return line | {"outputs": _as_json(self.outputs)} if self.outputs else line

    def draw(self, photo: PhotoLike) -> Image.Image:
        """Return an upright RGB copy of the photo with the detections on it."""
        read = read_photo(photo, "the photo")
        if read.size != (self.width, self.height):
            sizes = f"{self.width} x {self.height}, got {read.size[0]} x {read.size[1]}"
            raise BadValueError(read.name, f"expected the photo of these detections, which is {sizes}")
        picture = read.decode().whole()
        draw_detections(picture, list(self))
        return picture

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`. Names, corners, keypoints and attributes are in its `data`."""
        supervision = import_extra("supervision", "supervision")
        data = self.attributes | {"class_name": np.array(self.labels, str)}
        if self.corners is not None:
            data["xyxyxyxy"] = self.corners
        if self.keypoints is not None:
            data |= {"keypoints_xy": self.keypoints[..., :2], "keypoints_confidence": self.keypoints[..., 2]}
        return supervision.Detections(
            xyxy=self.boxes, mask=self.masks, confidence=self.scores, class_id=self.class_ids, data=data
        )


def _best(classifier: Classifier, class_id: int, scores: np.ndarray) -> Classification | None:
    """A row that it did not run on holds zeros, which would name its first class."""
    if not scores.any() or (classifier.for_classes is not None and class_id not in classifier.for_classes):
        return None
    best, labels = int(scores.argmax()), classifier.labels
    return Classification(labels[best] if best < len(labels) else str(best), best, float(scores.flat[best]))


def _as_json(values: Any) -> Any:
    """JSON has no bytes, NaN or infinity."""
    match values:
        case np.ndarray():
            return _as_json(values.tolist())
        case dict():
            return {name: _as_json(each) for name, each in values.items()}
        case list():
            return [_as_json(each) for each in values]
        case bytes():
            return values.decode(errors="backslashreplace")
    return values if math.isfinite(values) else None
