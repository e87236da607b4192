"""YOLO's labels: a text file for each photo, and a `data.yaml` or a plain list that names the classes."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt

from boxsieve.core.class_names import ColumnOfNames, NumberedNames, read_class_names
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import files_below
from boxsieve.core.text_files import is_yaml, naming, parse_yaml, read_text
from boxsieve.evaluation.file_names import files_named
from boxsieve.evaluation.labels import Category, Id, LabelledPhoto, Labels, counted, some_of, validated
from boxsieve.evaluation.yolo_rows import is_label_file, read_rows

_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_LEVELS_UP = 2  # from labels/val or valid/labels
_BLANK_IS_NONE = BeforeValidator(lambda value: None if value in ("", "null", "~") else value)


class _Settings(BaseModel):
    """What `data.yaml` says besides the names."""

    path: str = ""
    val: str | list[str] = Field(default="", validation_alias=AliasChoices("val", "validation"))
    kpt_shape: Annotated[tuple[PositiveInt, Annotated[int, Field(ge=2, le=3)]] | None, _BLANK_IS_NONE] = None
    kpt_oks_sigmas: Annotated[list[PositiveFloat] | None, _BLANK_IS_NONE] = None


class _Split(NamedTuple):
    photos: Sequence[Path]
    missing: list[str] | None = None  # known only where the photos are listed


def read_yolo_labels(path: Path, folder: Path, photos: Sequence[Path]) -> Labels:
    """`path` is the file of names, or the folder of label files. `photos` are those in and below `folder`."""
    if not photos:
        raise BoxsieveError(f"the folder {folder} holds no photos")
    names_file = _names_file_near(path) if path.is_dir() else path
    names, settings = read_class_names(names_file), _settings(names_file)
    roots = (names_file.parent / settings.path, names_file.parent, folder)  # `path` is often another machine's
    entries = [settings.val] if isinstance(settings.val, str) else settings.val
    splits = [place for entry in entries if entry and (place := _located(entry, roots))]
    chosen, missing = _validation_split(splits, folder, photos)
    label_file = _convention(chosen, folder, path if path.is_dir() else None)
    possible = {*range(len(names)), *_stated_ids(names)}
    background = [photo for photo in chosen if not label_file(photo).is_file()]
    rows = {
        photo: read_rows(label_file(photo), possible, settings.kpt_shape)
        for photo in chosen
        if label_file(photo).is_file()
    }
    with naming(names_file):
        class_ids = _class_ids(names, {each.category for annotations in rows.values() for each in annotations})
    categories = [Category(id, name) for id, name in zip(class_ids, names, strict=True)]
    places = {id: place for place, id in enumerate(class_ids)}
    labelled = [
        LabelledPhoto(
            id, photo, [replace(x, category=places[x.category]) for x in rows.pop(photo, [])], in_fractions=True
        )
        for id, photo in zip(_ids(chosen, folder), chosen, strict=True)
    ]
    if missing is None:
        missing = _without_photo(map(label_file, chosen), set(map(label_file, photos)))
    unlabelled = sorted(set(photos) - set(chosen))
    notes = list(_notes(chosen, background, folder))
    files = [names_file, *splits, *map(label_file, photos)]
    return Labels(categories, labelled, missing, unlabelled, settings.kpt_oks_sigmas, notes, files)


def _notes(photos: Sequence[Path], background: Sequence[Path], folder: Path) -> Iterator[str]:
    if background:
        yield f"{counted(len(background), 'photo')} without a label file, scored as empty: {some_of(background)}"
    if count := sum("train" in photo.relative_to(folder).parts for photo in photos):
        yield f"The figures include {counted(count, 'photo')} from a folder called train"


def _names_file_near(label_folder: Path) -> Path:
    """The nearest one names the classes. A `data.yaml` with the same names also brings its split and keypoints."""
    start = Path(os.path.abspath(label_folder))
    folders = (start, *start.parents[:_LEVELS_UP])
    files = [folder / name for folder in folders for name in _NAME_FILES if (folder / name).is_file()]
    if not files:
        raise BoxsieveError(
            f"no {', '.join(_NAME_FILES)} in {label_folder} or just above it names its classes: "
            "pass the file of names, or COCO's JSON, as --labels"
        )
    nearest, names = files[0], read_class_names(files[0])
    for file in files[1:]:
        if file.parent == nearest.parent and read_class_names(file) != names:
            raise BoxsieveError(f"{nearest} and {file} name other classes: pass the right one as --labels")
    for file in files:
        with contextlib.suppress(BoxsieveError):  # one further up may be about something else
            if file.suffix in (".yaml", ".yml") and read_class_names(file) == names:
                return file
    return nearest


def _stated_ids(names: Sequence[str]) -> Sequence[int]:
    return names.ids if isinstance(names, NumberedNames) else range(len(names))


def _class_ids(names: Sequence[str], used: set[int]) -> Sequence[int]:
    """As at export, numbered names go by their ids or by their order. Here the rows tell which, in place of a head."""
    stated, in_order = _stated_ids(names), range(len(names))
    if isinstance(names, ColumnOfNames) and used and in_order[-1] not in used:
        raise ValueError(f"{names[0]!r} may be a heading or a class: list only the names, one per line, in a .txt file")
    fitting = [ids for ids in (stated, in_order) if used <= set(ids)]
    if not fitting:
        raise ValueError(f"the labels' classes {some_of(sorted(used))} fit neither its ids nor its order from 0")
    if len(fitting) > 1 and used and stated[0] != 0:
        raise ValueError(
            f"its ids start at {stated[0]}, and the labels may count from there or from 0: number it as they do, from 0"
        )
    return fitting[0]


def _settings(path: Path) -> _Settings:
    with naming(path):
        text = read_text(path)
        document = parse_yaml(text) if is_yaml(text, path) else None
        return validated(_Settings, document) if isinstance(document, dict) else _Settings()


def _convention(photos: Sequence[Path], folder: Path, label_folder: Path | None) -> Callable[[Path], Path]:
    """Return where a photo's label file is, by the first convention under which any exists."""
    conventions: list[Callable[[Path], Path]] = [_under_labels, _beside]
    if label_folder is not None:
        top = Path(os.path.abspath(label_folder))
        conventions = [
            lambda photo: _beside(top / photo.relative_to(folder)),
            *(each for each in conventions if all(each(photo).is_relative_to(top) for photo in photos)),
        ]
    for convention in conventions:
        if any(convention(photo).is_file() for photo in photos):
            return convention
    raise BoxsieveError(
        f"no photo in {folder} has a label file, such as {conventions[0](photos[0])}: "
        "pass the folder that holds them as --labels"
    )


def _beside(photo: Path) -> Path:
    return Path(os.path.abspath(photo)).with_suffix(".txt")


def _under_labels(photo: Path) -> Path:
    """The last folder called `images` becomes `labels`."""
    before, found, after = str(_beside(photo)).rpartition(f"{os.sep}images{os.sep}")
    return Path(before + os.sep, "labels", after) if found else Path(after)


def _without_photo(files: Iterable[Path], taken: set[Path]) -> list[str]:
    """Return the label files that lie among `files` and are not `taken` by any photo."""
    top = Path(os.path.commonpath([file.parent for file in files]))
    others = (path for path in files_below(top) if path.suffix == ".txt")
    return sorted(str(path) for path in others if path not in taken and path.is_file() and is_label_file(path))


def _ids(photos: Sequence[Path], folder: Path) -> Sequence[Id]:
    """As in Ultralytics' results: a photo's stem, as a number where all are. Where stems repeat, its path."""
    stems = [photo.stem for photo in photos]
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    paths = [photo.relative_to(folder).as_posix() for photo in photos]
    choices: list[Sequence[Id]] = [numbers, stems, paths]
    return next(ids for ids in choices if len(set(ids)) == len(photos))


def _validation_split(places: Sequence[Path], folder: Path, photos: Sequence[Path]) -> _Split:
    """Return the photos of `val`, so that a whole data set is not scored on its training photos.

    Each place is a folder or a list of photos. If none leads into `folder`, take all of it.
    """
    folders = [inside for place in places if place.is_dir() and (inside := _seen_from(folder, place))]
    listed = [name for place in places if place.is_file() for name in _listed(place)]
    files = files_named(listed, folder, photos)
    wanted = {file.resolve() for file in files if file}
    chosen = [photo for photo in photos if any(map(photo.is_relative_to, folders)) or photo.resolve() in wanted]
    if folders and not chosen:
        raise BoxsieveError(f"found no photo in {folders[0]}, the data set's val: pass the folder to score")
    if not chosen:
        return _Split(photos)
    return _Split(chosen, [name for name, file in zip(listed, files, strict=True) if file is None] if listed else None)


def _listed(path: Path) -> list[str]:
    with naming(path):
        names = [name for line in read_text(path).splitlines() if (name := line.strip())]
    return [str(_located(name, [path.parent]) or name) for name in names]


def _located(entry: str, roots: Sequence[Path]) -> Path | None:
    entry = entry.replace("\\", "/")
    spellings = (entry.removeprefix("../"), entry)  # Roboflow writes ../valid/images for valid/images
    paths = (root / spelling for root in roots for spelling in spellings)
    return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)


def _seen_from(folder: Path, place: Path) -> Path | None:
    """Return `place` as a path that starts with `folder`, if it lies there."""
    for outer, inner in ((os.path.abspath(folder), place), (folder.resolve(), place.resolve())):
        if inner.is_relative_to(outer):
            return folder / inner.relative_to(outer)
    return None
