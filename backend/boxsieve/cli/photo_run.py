"""Many photos and clips through one client: finding them, and reporting in order."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from boxsieve.cli.flags import printable, report
from boxsieve.client import Client, Detections
from boxsieve.client.drawing import encode_picture
from boxsieve.client.inputs import NamedBytes, PhotoLike, is_named_as_photo
from boxsieve.client.options import DetectKeywords
from boxsieve.core.drawn_files import DrawingFolder, is_drawn
from boxsieve.core.errors import import_extra
from boxsieve.core.files import files_below, naming_failures, replacing
from boxsieve.core.text_files import escaped
from boxsieve.photos.reading import FORMATS, NotAPhotoError, open_photo

_NAMED_AS_CLIP = re.compile(r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|m2?ts|mpe?g|flv|wmv|mxf|ogv|y4m)", re.IGNORECASE)


def find_photos(arguments: Sequence[str]) -> list[str]:
    """Replace each folder with the photos in and below it, sorted and without hidden ones. One with none stays."""
    photos = []
    for argument in arguments:
        folder = Path(argument)
        if not folder.is_dir():
            photos.append(argument)
            continue
        visible = [path for path in files_below(folder) if not _is_special(path)]
        others = dict.fromkeys(path for path in visible if not _is_meant_as_photo(path))
        if len(others) == len(visible):
            photos.append(argument)
        elif others:
            _report_skipped("what is not a photo", list(others))
        photos += [str(path) for path in visible if path not in others]
    return photos


def _is_special(path: Path) -> bool:
    """Reading a pipe or a device may never end."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _report_skipped(kind: str, files: Sequence[Path | str]) -> None:
    report(escaped(f"Skipped {kind}: {files[0]}") + (f" and {len(files) - 1} more" if len(files) > 1 else ""))


def _without_drawings(files: Sequence[str]) -> Sequence[str]:
    """A folder or a shell's pattern also brings an earlier run's pictures. By themselves, they are meant."""
    drawn = dict.fromkeys(filter(is_drawn, files))
    others = [file for file in files if file not in drawn]
    if drawn and others:
        _report_skipped("what --draw wrote", list(drawn))
    return others or files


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
    client.describe(model)  # first, so that a wrong model leaves no folder behind
    if draw:
        photos = _without_drawings(photos)
    clips = set(filter(_is_clip, photos))
    if clips:
        import_extra("av", "video")
    run = _Run(client, model, keywords, as_json, in_flight, DrawingFolder(draw) if draw else None)
    failures, alone = 0, len(photos) == 1 and bool(clips)  # a clip has a bar of its own
    with tqdm(total=len(photos), unit="file" if clips else "photo", disable=alone or None, leave=False) as progress:
        for are_clips, files in itertools.groupby(photos, clips.__contains__):
            with contextlib.closing((run.report_clips if are_clips else run.report_photos)(list(files))) as successes:
                for succeeded in successes:
                    failures += not succeeded
                    progress.update()
    if failures and len(photos) > 1:
        report(f"boxsieve: {failures} of {len(photos)} files failed")
    return 1 if failures else 0


class _Run(NamedTuple):
    """The methods print, and yield whether a file succeeded."""

    client: Client
    model: str
    keywords: DetectKeywords
    as_json: bool
    in_flight: int | None
    drawings: DrawingFolder | None

    def report_photos(self, files: Sequence[str]) -> Generator[bool, None, None]:
        to_send, to_draw = itertools.tee(_readable_twice(photo) if self.drawings else photo for photo in files)
        outcomes = self.client.detect_many(
            self.model, to_send, in_flight=self.in_flight, return_errors=True, **self.keywords
        )
        with contextlib.closing(outcomes):
            for photo, outcome, source in zip(files, outcomes, to_draw, strict=True):
                try:
                    found = _checked(photo, outcome)
                    picture = _save(found.draw(source), photo, self.drawings) if self.drawings else None
                except (ValueError, OSError) as error:
                    self._print_error(photo, error)
                    yield False
                else:
                    print_result(
                        json.dumps({"image": photo} | found.as_json())
                        if self.as_json
                        else as_text(photo, found, picture)
                    )
                    yield True

    def report_clips(self, files: Sequence[str]) -> Generator[bool, None, None]:
        detect_in_clip = import_extra("boxsieve.cli.video_run", "video").detect_in_clip
        for clip in files:
            try:
                with self.drawings.writing(clip, ".mp4") if self.drawings else contextlib.nullcontext() as drawn:
                    frames = detect_in_clip(
                        self.client, self.model, clip, self.keywords, drawn=drawn, in_flight=self.in_flight
                    )
                    with contextlib.closing(frames):
                        for number, (time, found) in enumerate(frames):
                            line = {"image": clip, "frame": number, "time": round(time, 6)}
                            name = f"{clip}, frame {number}"
                            print_result(
                                json.dumps(line | found.as_json()) if self.as_json else as_text(name, found, None)
                            )
            except BrokenPipeError:
                raise
            except (ValueError, OSError) as error:
                self._print_error(clip, error)
                yield False
            else:
                if drawn and not self.as_json:
                    print_result(escaped(f"  drawn in {drawn}"))
                yield True

    def _print_error(self, file: str, error: Exception) -> None:
        if self.as_json:
            print_result(json.dumps({"image": file, "error": str(error)}))
        tqdm.write(escaped(f"boxsieve: {error}"), file=sys.stderr)


def print_result(text: str) -> None:
    with naming_failures("standard output"):
        tqdm.write(printable(text))
        sys.stdout.flush()


def _save(picture: Image.Image, photo: str, folder: DrawingFolder) -> Path:
    encoded, suffix = encode_picture(picture)
    with folder.writing(photo, suffix) as path, replacing(path) as draft:
        draft.write_bytes(encoded)
    return path


def _is_clip(file: str) -> bool:
    if not os.path.isfile(file) or _is_meant_as_photo(Path(file)):
        return False
    if _NAMED_AS_CLIP.fullmatch(Path(file).suffix):  # so that a broken clip fails as a clip
        return True
    if importlib.util.find_spec("av") is None:  # only the name is a reason to ask for the extra
        return False
    return bool(import_extra("boxsieve.cli.video_run", "video").is_meant_as_clip(file))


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


def as_text(photo: str, found: Detections, picture: Path | None) -> str:
    count = len(found)
    lines = [f"{photo} ({found.width} x {found.height}): {count} {'object' if count == 1 else 'objects'}"]
    width = max(map(len, found.labels), default=0)
    for each in found:
        box = ", ".join(f"{value:z.0f}" for value in each.box)
        best = "".join(f"  {name}: {x.label} {x.score:.2f}" for name, x in (each.classified or {}).items())
        lines.append(f"  {each.label:<{width}}  {each.score:.2f}  [{box}]{best}")
    if picture is not None:
        lines.append(f"  drawn in {picture}")
    return "\n".join(map(escaped, lines))
