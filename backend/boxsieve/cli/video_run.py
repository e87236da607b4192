"""A clip through a client: its frames in order, and the clip that `--draw` writes."""

import contextlib
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from boxsieve.client import Client, Detections
from boxsieve.client.drawing import draw_detections
from boxsieve.client.options import DetectKeywords
from boxsieve.client.video.reader import VideoFile, VideoFrame
from boxsieve.client.video.writer import ClipWriter
from boxsieve.core.text_files import escaped


def is_meant_as_clip(path: str) -> bool:
    """By its content."""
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
        exiting_on_sigterm(),
        VideoFile(path) as clip,
        drawing_clip(drawn) if drawn else contextlib.nullcontext() as draw_frame,
        contextlib.closing(client.detect_many(model, pictures(clip), in_flight=in_flight, **keywords)) as answers,
    ):
        name = escaped(Path(path).name)
        for found in tqdm(answers, name, clip.expected_frames, unit="frame", disable=None, leave=False):
            frame = on_their_way.popleft()
            if draw_frame is not None:
                draw_frame(frame, found)
            yield float(frame.time), found


@contextlib.contextmanager
def drawing_clip(path: Path, *, live: bool = False) -> Iterator[Callable[[VideoFrame, Detections], None]]:
    """Yield a function that adds a frame. A signal within the writer would lose frames or the index, so it waits."""
    writer = ClipWriter(path, live=live)

    def draw_frame(frame: VideoFrame, found: Detections) -> None:
        draw_detections(frame.picture, list(found))
        with _delaying_signals():
            writer.write(frame)

    try:
        yield draw_frame
    finally:
        with _delaying_signals():
            writer.close()


def exiting_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """As Ctrl-C does, so that files are closed. It is how Docker and systemd stop a program."""
    return _handling(signal.SIGTERM, lambda number: sys.exit(128 + number))


@contextlib.contextmanager
def _delaying_signals() -> Iterator[None]:
    caught: list[int] = []
    with _handling(signal.SIGINT, caught.append), _handling(signal.SIGTERM, caught.append):
        yield
    for number in caught:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: handler(number)))
        yield
