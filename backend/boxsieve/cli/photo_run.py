"""Many photos through one client: finding them, and reporting in order."""

import contextlib
import itertools
import json
import mimetypes
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from boxsieve.cli.client import Client as ModelClient
from boxsieve.cli.flags import report
from boxsieve.client import Client, Detections
from boxsieve.client.inputs import NamedBytes, PhotoLike
from boxsieve.client.options import Keywords
from boxsieve.steps.photos import FORMATS, NotAPhotoError, open_photo

_LONGEST_STEM_BYTES = 230  # a file name has at most 255


def find_photos(arguments: Sequence[str]) -> list[str]:
    """Replace each folder with the photos in and below it, sorted and without hidden ones. One with none stays."""
    Image.MAX_IMAGE_PIXELS = None  # the server's limit decides
    photos = []
    for argument in arguments:
        folder = Path(argument)
        if not folder.is_dir():
            photos.append(argument)
            continue
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        visible = [path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts)]
        others = dict.fromkeys(path for path in visible if not _is_meant_as_photo(path))
        if len(others) == len(visible):
            photos.append(argument)
        elif others:
            first, *rest = others
            report(f"Skipped what is not a photo: {first}" + (f" and {len(rest)} more" if rest else ""))
        photos += [str(path) for path in visible if path not in others]
    return photos


def _is_meant_as_photo(path: Path) -> bool:
    """By its name or by its content, so that a broken photo fails aloud and a labels file does not."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    if media_type.startswith("image/") or Image.registered_extensions().get(path.suffix.lower()) in FORMATS:
        return True
    try:
        with path.open("rb") as file:
            open_photo(file, path.name)
    except (ValueError, OSError) as error:
        return not isinstance(error, NotAPhotoError)
    return True


def detect_all(
    client: ModelClient, photos: Sequence[str], *, as_json: bool, draw: Path | None, concurrency: int | None = None
) -> int:
    """As `report_photos`, for the released client."""
    keywords = Keywords(parameters=client.parameters)
    return report_photos(
        client.client, client.model, photos, keywords, as_json=as_json, draw=draw, in_flight=concurrency
    )


def report_photos(
    client: Client,
    model: str,
    photos: Sequence[str],
    keywords: Keywords,
    *,
    as_json: bool,
    draw: Path | None,
    in_flight: int | None = None,
) -> int:
    """Print every photo's detections or error, and return the exit status."""
    client.describe(model)  # so that a wrong model leaves no folder behind
    pictures = _picture_paths(photos, draw) if draw else [None] * len(photos)
    to_send, to_draw = itertools.tee(map(_readable_twice, photos) if draw else photos)
    outcomes = client.detect_many(model, to_send, in_flight=in_flight, return_errors=True, **keywords)
    failures = 0
    with contextlib.closing(outcomes), tqdm(total=len(photos), unit="photo", disable=None, leave=False) as progress:
        for photo, outcome, source, picture in zip(photos, outcomes, to_draw, pictures, strict=True):
            try:
                found = _checked(photo, outcome)
                if picture is not None:
                    found.draw(source).save(picture, quality=90)
            except (ValueError, OSError) as error:
                failures += 1
                if as_json:
                    tqdm.write(json.dumps({"image": photo, "error": str(error)}))
                tqdm.write(f"boxsieve: {error}", file=sys.stderr)
            else:
                tqdm.write(
                    json.dumps({"image": photo} | found.as_json()) if as_json else _as_text(photo, found, picture)
                )
            sys.stdout.flush()
            progress.update()
    if failures and len(photos) > 1:
        report(f"boxsieve: {failures} of {len(photos)} files failed")
    return 1 if failures else 0


def _readable_twice(photo: str) -> PhotoLike:
    with contextlib.suppress(OSError):  # the client names it
        if Path(photo).is_fifo():
            return NamedBytes(Path(photo).read_bytes(), photo)
    return photo


def _checked(photo: str, outcome: Detections | Exception) -> Detections:
    if isinstance(outcome, IsADirectoryError):
        raise ValueError(f"the folder {Path(photo)} holds no photos: expected {', '.join(FORMATS)}")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _picture_paths(photos: Sequence[str], folder: Path) -> list[Path | None]:
    """Name each picture after its photo. None overwrites a photo or another picture of this run."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = {Path(photo).resolve() for photo in photos}
    numbers: dict[str, Iterator[int]] = {}
    pictures: list[Path | None] = []
    for photo in photos:
        stem = os.fsencode(Path(photo).stem)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        for number in numbers.setdefault(stem, itertools.count(1)):
            picture = folder / (f"{stem}_boxes.jpg" if number == 1 else f"{stem}_boxes_{number}.jpg")
            if picture.resolve() not in taken:
                break
        taken.add(picture.resolve())
        pictures.append(picture)
    return pictures


def _as_text(photo: str, found: Detections, picture: Path | None) -> str:
    count = len(found)
    lines = [f"{photo} ({found.width} x {found.height}): {count} {'object' if count == 1 else 'objects'}"]
    width = max(map(len, found.labels), default=0)
    for label, _, score, box, *_ in found:
        lines.append(f"  {label:<{width}}  {score:.2f}  [{', '.join(f'{value:.0f}' for value in box)}]")
    if picture is not None:
        lines.append(f"  drawn in {picture}")
    # The terminal may lack a label's letters, and a file's name need not be text at all.
    return "\n".join(lines).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
