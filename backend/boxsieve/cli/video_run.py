"""A clip through a client: its frames in order, and the clip that `--draw` writes."""

import contextlib
import re
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from boxsieve.client import Client, Detections
from boxsieve.client.drawing import draw_detections
from boxsieve.client.options import DetectKeywords
from boxsieve.client.video.reader import VideoFile, VideoFrame
from boxsieve.client.video.writer import ClipWriter

_NAMED_AS_CLIP = re.compile(r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|m2?ts|mpe?g|flv|wmv|mxf|ogv|y4m)", re.IGNORECASE)


def is_meant_as_clip(path: str) -> bool:
    """By its name or by its content, so that a broken clip fails as a clip."""
    if _NAMED_AS_CLIP.fullmatch(Path(path).suffix):
        return True
    try:
        with VideoFile(path):
            return True
    except (ValueError, OSError):
        return False


def detect_in_clip(
    client: Client, model: str, path: str, keywords: DetectKeywords, *, drawn: Path | None, in_flight: int | None
) -> Generator[tuple[float, Detections], None, None]:
    """Yield each frame's time in seconds and its detections. The first failure ends them, and what is drawn stays."""
    on_their_way: deque[VideoFrame] = deque()  # `itertools.tee` would keep dozens more

    def pictures(clip: VideoFile) -> Iterator[Image.Image]:
        for number, frame in enumerate(clip.frames()):
            frame.picture.filename = f"{path}, frame {number}"  # type: ignore[attr-defined]  # for the client's errors
            on_their_way.append(frame)
            yield frame.picture

    with (
        VideoFile(path) as clip,
        ClipWriter(drawn) if drawn else contextlib.nullcontext() as writer,
        contextlib.closing(client.detect_many(model, pictures(clip), in_flight=in_flight, **keywords)) as answers,
    ):
        name = Path(path).name
        for found in tqdm(answers, name, clip.expected_frames, unit="frame", disable=None, leave=False):
            frame = on_their_way.popleft()
            if writer is not None:
                draw_detections(frame.picture, list(found))
                writer.write(frame)
            yield float(frame.time), found
