"""COCO's JSON, as the many tools that write it really do."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pycocotools import mask as coco_masks
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from boxsieve.core.text_files import naming, parse_json, read_text
from boxsieve.evaluation.file_names import files_named
from boxsieve.evaluation.labels import (
    Annotation,
    Category,
    Id,
    LabelledPhoto,
    Labels,
    counted,
    enclosing_box,
    some_of,
    validated,
)
from boxsieve.evaluation.masks import mask_of, polygons_of


class _Image(BaseModel):
    id: Id
    file_name: str
    width: NonNegativeInt | None = None
    height: NonNegativeInt | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: Id
    name: str


class _Annotation(BaseModel):
    """Its own id is not read: pycocotools never matches an id of 0, and loses objects that share one."""

    image_id: Id
    category_id: Id
    bbox: list[FiniteFloat] | None = None
    area: Annotated[FiniteFloat, Field(ge=0)] | None = None
    iscrowd: bool | None = None
    segmentation: Any = None
    keypoints: list[FiniteFloat] | None = None


class _Document(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco_labels(path: Path, folder: Path, photos: Sequence[Path]) -> Labels:
    """`photos` are those in and below `folder`."""
    with naming(path):
        document = _parse(read_text(path))
        annotations, strays = _annotations_by_image(document)
    files = files_named([image.file_name for image in document.images], folder, photos)
    pairs, taken = list(zip(document.images, files, strict=True)), set(files)
    notes = []
    if strays:
        notes.append(f"Annotations of image ids that {path} does not list are left out: {some_of(strays)}")
    if repeated := [file for file, count in Counter(files).items() if file and count > 1]:
        notes.append(
            f"{counted(len(repeated), 'photo')} listed under several ids, and scored for each: {some_of(repeated)}"
        )
    return Labels(
        [Category(each.id, each.name) for each in document.categories],
        [LabelledPhoto(image.id, file, annotations[str(image.id)], image.size) for image, file in pairs if file],
        missing_photos=[image.file_name for image, file in pairs if file is None],
        unlabelled_photos=[photo for photo in photos if photo not in taken],
        notes=notes,
        files=[path],
    )


def _parse(text: str) -> _Document:
    content = parse_json(text)
    if not isinstance(content, dict) or not content.keys() >= _Document.model_fields.keys():
        raise ValueError("expected COCO's labels: one object with images, annotations and categories")
    return validated(_Document, content)


def _annotations_by_image(document: _Document) -> tuple[dict[str, list[Annotation]], list[Id]]:
    """Also return the ids of photos that have annotations and are not listed, as in a subset made by hand."""
    images, categories = _places(document.images, "images"), _places(document.categories, "categories")
    by_image, strays = defaultdict(list), []
    for number, each in enumerate(document.annotations):
        if (image := images.get(str(each.image_id))) is None:
            strays.append(each.image_id)
            continue
        try:
            by_image[str(each.image_id)].append(_annotation(each, document.images[image], categories))
        except (ValueError, TypeError) as error:
            raise ValueError(f"annotations[{number}]: {error}") from error
    boxes = [each.box for annotations in by_image.values() for each in annotations]
    if boxes and np.max(boxes) <= 1:
        raise ValueError("expected boxes in pixels, but no number of any bbox is above 1")
    return by_image, list(dict.fromkeys(strays))


def _places(rows: Sequence[_Image | _Category], table: str) -> dict[str, int]:
    """By the id as text, since a file may give it as 7 here and as "7" there."""
    places: dict[str, int] = {}
    for place, row in enumerate(rows):
        if (first := places.setdefault(str(row.id), place)) != place:
            raise ValueError(f"{table}[{first}] and {table}[{place}] both have the id {row.id!r}")
    return places


def _annotation(given: _Annotation, image: _Image, categories: dict[str, int]) -> Annotation:
    if (category := categories.get(str(given.category_id))) is None:
        raise ValueError(f"no category has the id {given.category_id!r}")
    box = given.bbox or _box_around(given.segmentation, image)
    if len(box) != 4 or min(box[2:]) < 0 or not np.isfinite(box).all():
        raise ValueError(f"expected a bbox of x, y, width and height, got {reprlib.repr(box)}")
    if given.keypoints and len(given.keypoints) % 3:
        raise ValueError(f"expected x, y and visibility for each keypoint, got {len(given.keypoints)} numbers")
    keypoints = np.reshape(given.keypoints, (-1, 3)) if given.keypoints else None
    area = given.area or None  # tools that do not compute it write 0
    return Annotation(category, box, area, bool(given.iscrowd), given.segmentation or None, keypoints)


def _box_around(segmentation: Any, image: _Image) -> list[float]:
    if polygons := polygons_of(segmentation):
        return enclosing_box(np.concatenate(polygons))
    mask = mask_of(segmentation, *image.size) if image.size else None
    return [] if mask is None else coco_masks.toBbox(mask).tolist()
