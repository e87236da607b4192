"""Many photos and clips through one client: finding them, and reporting in order."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from boxsieve.cli.flags import printable, report
from boxsieve.client import Client, Detections
from boxsieve.client.drawing import save_picture
from boxsieve.client.inputs import NamedBytes, PhotoLike, is_named_as_photo
from boxsieve.client.options import DetectKeywords
from boxsieve.core.errors import import_extra
from boxsieve.photos.reading import FORMATS, NotAPhotoError, open_photo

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
    if is_named_as_photo(path):
        return True
    try:
        with path.open("rb") as file:
            open_photo(file, path.name)
    except (ValueError, OSError) as error:
        return not isinstance(error, NotAPhotoError)
    return True


def report_photos(
    client: Client,
    model: str,
    photos: Sequence[str],
    keywords: DetectKeywords,
    *,
    as_json: bool,
    draw: Path | None,
    in_flight: int | None = None,
) -> int:
    """Print the detections or error of every photo and clip, and return the exit status."""
    client.describe(model)  # so that a wrong model leaves no folder behind
    clips = set(filter(_is_clip, photos))
    pictures = _picture_paths(photos, clips, draw) if draw else [None] * len(photos)
    run = _Run(client, model, keywords, as_json, in_flight)
    failures, alone = 0, len(photos) == 1 and bool(clips)  # a clip has a bar of its own
    with tqdm(total=len(photos), unit="file" if clips else "photo", disable=alone or None, leave=False) as progress:
        for are_clips, files in itertools.groupby(zip(photos, pictures, strict=True), lambda each: each[0] in clips):
            with contextlib.closing((run.report_clips if are_clips else run.report_photos)(list(files))) as successes:
                for succeeded in successes:
                    failures += not succeeded
                    progress.update()
    if failures and len(photos) > 1:
        report(f"boxsieve: {failures} of {len(photos)} files failed")
    return 1 if failures else 0


class _Run(NamedTuple):
    """Each file comes with the path to draw it in. The methods print, and yield whether a file succeeded."""

    client: Client
    model: str
    keywords: DetectKeywords
    as_json: bool
    in_flight: int | None

    def report_photos(self, files: Sequence[tuple[str, Path | None]]) -> Generator[bool, None, None]:
        to_send, to_draw = itertools.tee(_readable_twice(photo) if picture else photo for photo, picture in files)
        outcomes = self.client.detect_many(
            self.model, to_send, in_flight=self.in_flight, return_errors=True, **self.keywords
        )
        with contextlib.closing(outcomes):
            for (photo, picture), outcome, source in zip(files, outcomes, to_draw, strict=True):
                try:
                    found = _checked(photo, outcome)
                    picture = picture and save_picture(found.draw(source), picture)
                except (ValueError, OSError) as error:
                    self._print_error(photo, error)
                    yield False
                else:
                    _print(
                        json.dumps({"image": photo} | found.as_json())
                        if self.as_json
                        else _as_text(photo, found, picture)
                    )
                    yield True

    def report_clips(self, files: Sequence[tuple[str, Path | None]]) -> Generator[bool, None, None]:
        detect_in_clip = import_extra("boxsieve.cli.video_run", "client").detect_in_clip
        for clip, drawn in files:
            frames = detect_in_clip(self.client, self.model, clip, self.keywords, drawn=drawn, in_flight=self.in_flight)
            try:
                with contextlib.closing(frames):
                    for number, (time, found) in enumerate(frames):
                        line = {"image": clip, "frame": number, "time": round(time, 6)}
                        name = f"{clip}, frame {number}"
                        _print(json.dumps(line | found.as_json()) if self.as_json else _as_text(name, found, None))
            except BrokenPipeError:
                raise
            except (ValueError, OSError) as error:
                self._print_error(clip, error)
                yield False
            else:
                if drawn and not self.as_json:
                    _print(f"  drawn in {drawn}")
                yield True

    def _print_error(self, file: str, error: Exception) -> None:
        if self.as_json:
            _print(json.dumps({"image": file, "error": str(error)}))
        tqdm.write(f"boxsieve: {error}", file=sys.stderr)


def _print(text: str) -> None:
    tqdm.write(printable(text))
    sys.stdout.flush()


def _is_clip(file: str) -> bool:
    if not os.path.isfile(file) or _is_meant_as_photo(Path(file)):
        return False
    return bool(import_extra("boxsieve.cli.video_run", "client").is_meant_as_clip(file))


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


def _picture_paths(photos: Sequence[str], clips: Collection[str], folder: Path) -> list[Path | None]:
    """Name each picture after its photo. None overwrites a photo or another picture of this run."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = {Path(photo).resolve() for photo in photos}
    numbers: dict[tuple[str, str], Iterator[int]] = {}
    pictures: list[Path | None] = []
    for photo in photos:
        stem = os.fsencode(Path(photo).stem)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        suffixes = (".mp4",) if photo in clips else (".jpg", ".png")  # `save_picture` chooses
        for number in numbers.setdefault((stem, suffixes[0]), itertools.count(1)):
            picture = folder / ((f"{stem}_boxes" if number == 1 else f"{stem}_boxes_{number}") + suffixes[0])
            if not any(picture.with_suffix(suffix).resolve() in taken for suffix in suffixes):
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
    return "\n".join(lines)
