"""Many photos through one client: finding them, keeping requests in flight, and reporting in order."""

import io
import itertools
import json
import mimetypes
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from boxsieve.cli.flags import report
from boxsieve.client.drawing import draw_detections
from boxsieve.client.model_client import Client, Detection
from boxsieve.steps.photos import FORMATS, NotAPhotoError, decode_photo, open_photo

_FEWEST_IN_FLIGHT = 4  # even with a batch of one, an ensemble's steps work on different photos at once
_MOST_IN_FLIGHT = 32  # within the queue of an exported network
_LONGEST_STEM_BYTES = 230  # a file name has at most 255


class _Result(NamedTuple):
    width: int
    height: int
    detections: list[Detection]
    picture: Path | None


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
    client: Client, photos: Sequence[str], *, as_json: bool, draw: Path | None, concurrency: int | None = None
) -> int:
    """Print every photo's detections or error, and return the exit status."""
    # One batch runs while the next one fills.
    in_flight = concurrency or min(max(2 * client.max_batch_size, _FEWEST_IN_FLIGHT), _MOST_IN_FLIGHT)
    pictures = _picture_paths(photos, draw) if draw else [None] * len(photos)
    failures = 0
    with tqdm(total=len(photos), unit="photo", disable=None, leave=False) as progress:
        for photo, job in zip(photos, _started_jobs(client, photos, pictures, in_flight), strict=True):
            try:
                result = job.result()
            except (ValueError, OSError) as error:
                failures += 1
                if as_json:
                    tqdm.write(json.dumps({"image": photo, "error": str(error)}))
                tqdm.write(f"boxsieve: {error}", file=sys.stderr)
            else:
                tqdm.write(_as_json(photo, result) if as_json else _as_text(photo, result))
            sys.stdout.flush()
            progress.update()
    if failures and len(photos) > 1:
        report(f"boxsieve: {failures} of {len(photos)} files failed")
    return 1 if failures else 0


def _started_jobs(
    client: Client, photos: Sequence[str], pictures: Sequence[Path | None], in_flight: int
) -> Iterator[Future[_Result]]:
    threads = ThreadPoolExecutor(in_flight)
    try:
        jobs = (threads.submit(_detect, client, Path(x), y) for x, y in zip(photos, pictures, strict=True))
        window = deque(itertools.islice(jobs, 4 * in_flight))  # longer, so that one slow photo stalls nothing
        while window:
            yield window.popleft()
            window.extend(itertools.islice(jobs, 1))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _detect(client: Client, path: Path, picture: Path | None) -> _Result:
    if path.is_dir():
        raise ValueError(f"the folder {path} holds no photos: expected {', '.join(FORMATS)}")
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        header = open_photo(file, str(path))  # first, so that a video is never read whole
        file.seek(0)
        detections = client.detect(file.read(), str(path))
        photo = decode_photo(header, str(path))  # last, once the photo has passed the server's limits
    if picture is not None:
        draw_detections(photo, detections)
        photo.save(picture, quality=90)
    return _Result(photo.width, photo.height, detections, picture)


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


def _as_json(photo: str, result: _Result) -> str:
    detections = [{key: x for key, x in each._asdict().items() if x is not None} for each in result.detections]
    for detection in detections:
        if "mask" in detection:
            detection["mask"] = {"size": [result.height, result.width], "counts": detection["mask"].decode()}
    return json.dumps({"image": photo, "width": result.width, "height": result.height, "detections": detections})


def _as_text(photo: str, result: _Result) -> str:
    count = len(result.detections)
    lines = [f"{photo} ({result.width} x {result.height}): {count} {'object' if count == 1 else 'objects'}"]
    width = max((len(detection.label) for detection in result.detections), default=0)
    for label, _, score, box, *_ in result.detections:
        lines.append(f"  {label:<{width}}  {score:.2f}  [{', '.join(f'{value:.0f}' for value in box)}]")
    if result.picture is not None:
        lines.append(f"  drawn in {result.picture}")
    # The terminal may lack a label's letters, and a file's name need not be text at all.
    return "\n".join(lines).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
