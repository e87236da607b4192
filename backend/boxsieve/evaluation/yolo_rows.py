"""One of YOLO's label files: a row for each object, with its class and then fractions of the upright photo."""

import re
import reprlib
from collections.abc import Set
from pathlib import Path

import numpy as np

from boxsieve.core.text_files import naming, read_text
from boxsieve.evaluation.labels import Annotation, enclosing_box

KeypointShape = tuple[int, int]  # points, and 2 or 3 numbers for each
_OVERHANG = 0.5  # an oriented box's corners may lie outside the photo, but pixels are far beyond this


def read_rows(path: Path, class_ids: Set[int], keypoint_shape: KeypointShape | None) -> list[Annotation]:
    """Each annotation's category is its class id. A repeated row counts once, as in Ultralytics."""
    rows: dict[tuple[float, ...], Annotation] = {}
    with naming(path):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            try:
                if values := tuple(map(_number, line.partition("#")[0].split())):
                    rows[values] = _annotation(values, class_ids, keypoint_shape)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
    return list(rows.values())


def is_label_file(path: Path) -> bool:
    """Unlike the lists of photos or classes and the notes that lie among them."""
    try:
        return re.match(r"\s*($|[\d.]+([ \t]+[-+\d.,eE]+){4})", read_text(path)) is not None
    except UnicodeDecodeError:
        return False


def _number(word: str) -> float:
    try:
        return float(word.replace(",", "."))  # spaces part the numbers, so a comma is some locale's decimal mark
    except ValueError:
        raise ValueError(f"expected numbers with spaces between, got {reprlib.repr(word)}") from None


def _annotation(values: tuple[float, ...], class_ids: Set[int], shape: KeypointShape | None) -> Annotation:
    class_id, *numbers = values
    if not class_id.is_integer() or (category := int(class_id)) not in class_ids:
        raise ValueError(f"class {class_id:g} has no name: ids go from {min(class_ids)} to {max(class_ids)}")
    if len(numbers) == 4:
        return Annotation(category, _box(numbers))
    if shape is not None:
        return Annotation(category, _box(numbers[:4]), keypoints=_keypoints(numbers[4:], shape))
    if len(numbers) < 6 or len(numbers) % 2:
        raise ValueError(
            f"expected a class and then a box of 4 numbers or a polygon's x and y, got {len(numbers)} after it: "
            "keypoints need kpt_shape in data.yaml"
        )
    _check_fractions(numbers, ": keypoints need kpt_shape in data.yaml")
    return Annotation(category, enclosing_box(numbers), segmentation=[numbers])


def _box(numbers: list[float]) -> list[float]:
    _check_fractions(numbers)
    if len(numbers) != 4 or min(numbers[2:]) < 0:
        raise ValueError(f"expected a box's centre, width and height, got {numbers}")
    x, y, width, height = numbers
    return [x - width / 2, y - height / 2, width, height]


def _keypoints(numbers: list[float], shape: KeypointShape) -> np.ndarray:
    if len(numbers) != (expected := shape[0] * shape[1]):
        raise ValueError(f"expected {expected} numbers after the box for kpt_shape {list(shape)}, got {len(numbers)}")
    points = np.reshape(numbers, shape)
    is_labelled = points[:, 2] > 0 if shape[1] == 3 else (points >= 0).all(1)
    _check_fractions(points[is_labelled, :2].ravel().tolist())
    return np.column_stack([np.where(is_labelled[:, None], points[:, :2], 0), is_labelled])


def _check_fractions(numbers: list[float], advice: str = "") -> None:
    for number in numbers:
        if not -_OVERHANG <= number <= 1 + _OVERHANG:
            raise ValueError(f"expected fractions of the photo's size, from 0 to 1, got {number:g}{advice}")
