"""Telling COCO's labels from YOLO's."""

from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.text_files import naming, read_text
from boxsieve.evaluation.coco_labels import read_coco_labels
from boxsieve.evaluation.file_names import photos_in
from boxsieve.evaluation.labels import Labels, some_of
from boxsieve.evaluation.yolo_labels import read_yolo_labels


def read_labels(path: Path, folder: Path) -> Labels:
    """Read the labels of the photos in and below `folder`."""
    if not path.exists():
        raise BoxsieveError(f"--labels: {path} does not exist")
    if not folder.is_dir():
        raise BoxsieveError(f"{folder} is not a folder")
    photos = photos_in(folder)
    labels = (read_coco_labels if _is_json(path) else read_yolo_labels)(path, folder, photos)
    if labels.missing_photos and not labels.photos:
        raise BoxsieveError(f"{folder} has none of the photos of {path}: {some_of(labels.missing_photos)}")
    if all(each.is_crowd for photo in labels.photos for each in photo.annotations):
        raise BoxsieveError(f"{path} labels no object in the photos of {folder}")
    return labels


def _is_json(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in (".json", ".yaml", ".yml"):
        return path.is_file() and path.suffix.lower() == ".json"
    with naming(path):
        return read_text(path).lstrip().startswith("{")
