"""Following a source of frames that does not wait: each answer is for the newest frame."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from boxsieve.client.detections import Detections
from boxsieve.client.inputs import Photo, PhotoLike
from boxsieve.client.session import Run
from boxsieve.core.errors import BadTypeError, import_extra

Item = TypeVar("Item")
Frames: TypeAlias = str | os.PathLike[str] | Iterable[PhotoLike]
LiveAnswer: TypeAlias = tuple[Any, Detections]

_CLOSING_SECONDS = 1.0  # for a read that is under way: its owner may release the camera next


class Arrival(NamedTuple):
    number: int  # among all frames of the source, from 0
    clock: float  # `time.monotonic`
    timestamp: float  # `time.time`

    @classmethod
    def now(cls, number: int) -> Self:
        return cls(number, time.monotonic(), time.time())


class LiveFrame(NamedTuple):
    frame: Any  # what the caller gets
    photo: Photo  # what the server gets
    arrival: Arrival


class Backlog(Generic[Item]):
    """What a reading thread has received and nobody has taken yet."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: list[Item] = []
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self.has_ended = threading.Event()

    def fill_with(self, read: Callable[[], None]) -> None:
        """Call `read` in a thread. Its return or its error ends the backlog."""

        def fill() -> None:
            try:
                read()
            except BaseException as error:
                self.end(error)
            self.end()

        self._thread = threading.Thread(target=fill, name="boxsieve frames", daemon=True)
        self._thread.start()

    def put(self, item: Item, *, drop_older: bool) -> None:
        with self._changed:
            if drop_older:
                self._items.clear()
            self._items.append(item)
            self._changed.notify()

    def end(self, error: BaseException | None = None) -> None:
        with self._changed:
            self._error = self._error or error
            self.has_ended.set()
            self._changed.notify()

    def take(self) -> list[Item]:
        """Wait for items. After the last, raise the reader's error or return none."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.has_ended.is_set())
            items, self._items = self._items, []
        if not items and self._error:
            raise self._error
        return items

    def close(self) -> None:
        self.end()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_SECONDS)


class FrameSource(Protocol):
    def newest(self) -> LiveFrame | None:
        """Wait for a frame that is newer than the last. None is the end."""

    def close(self) -> None: ...


class _CallersFrames:
    """Each frame is copied before the next is asked for, since a camera may fill the same array again."""

    def __init__(self, run: Run, frames: Iterable[PhotoLike] | AsyncIterable[PhotoLike]) -> None:
        self._run, self._count, self._backlog = run, 0, Backlog[LiveFrame]()
        self._task = None
        if isinstance(frames, Iterable):
            self._backlog.fill_with(lambda: self._read(frames))
        else:
            self._task = asyncio.create_task(self._read_async(frames))

    def newest(self) -> LiveFrame | None:
        return next(iter(self._backlog.take()), None)

    def close(self) -> None:
        if self._task is not None:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        self._backlog.close()

    def _read(self, frames: Iterable[PhotoLike]) -> None:
        for frame in frames:
            if self._backlog.has_ended.is_set():
                return
            self._offer(frame)

    async def _read_async(self, frames: AsyncIterable[PhotoLike]) -> None:
        try:
            async for frame in frames:
                await asyncio.to_thread(self._offer, frame)
        except Exception as error:
            self._backlog.end(error)
        finally:
            self._backlog.end()

    def _offer(self, frame: PhotoLike) -> None:
        arrival = Arrival.now(self._count)
        self._backlog.put(LiveFrame(frame, self._run.read(frame, self._count), arrival), drop_older=True)
        self._count += 1


def _open_source(run: Run, frames: Frames | AsyncIterable[PhotoLike]) -> FrameSource:
    if isinstance(frames, str | os.PathLike):
        stream: FrameSource = import_extra("boxsieve.client.video.stream", "video").LiveStream(run, os.fspath(frames))
        return stream
    return _CallersFrames(run, frames)


def _check_frames(frames: object, *kinds: type) -> None:
    is_one_photo = isinstance(frames, bytes | bytearray | memoryview) or getattr(frames, "ndim", None) == 3
    if is_one_photo or not isinstance(frames, (os.PathLike, *kinds)):
        raise BadTypeError("frames", f"expected an iterable of frames or a stream's URL, got {type(frames).__name__}")


class _Progress:
    """The attributes tell of the frame that was yielded last."""

    number = -1  # among all frames that have arrived, from 0
    time = 0.0  # of its arrival, in seconds from that of the first frame yielded
    timestamp = 0.0  # the same, in seconds from 1970
    dropped = 0  # frames before it that got no answer
    _start: float | None = None

    def _note(self, answered: tuple[LiveFrame, Detections]) -> LiveAnswer:
        (frame, _, arrival), found = answered
        self._start = arrival.clock if self._start is None else self._start
        self.dropped += arrival.number - self.number - 1
        self.number, self.time, self.timestamp = arrival.number, arrival.clock - self._start, arrival.timestamp
        return frame, found


class LiveAnswers(_Progress):
    """An iterator of `(frame, found)`. Closing it, or dropping it, stops the reading."""

    def __init__(self, run: Run, frames: Frames, detect: Callable[[Photo], Detections]) -> None:
        _check_frames(frames, Iterable)
        self._answers = _answers(run, frames, detect)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> LiveAnswer:
        return self._note(next(self._answers))

    def close(self) -> None:
        self._answers.close()


class AsyncLiveAnswers(_Progress):
    """As `LiveAnswers`, for `async for`."""

    def __init__(self, start_run: Callable[[], Awaitable[Run]], frames: Frames | AsyncIterable[PhotoLike]) -> None:
        _check_frames(frames, Iterable, AsyncIterable)
        self._answers = _async_answers(start_run, frames)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LiveAnswer:
        return self._note(await anext(self._answers))

    async def aclose(self) -> None:
        await self._answers.aclose()


def _answers(
    run: Run, frames: Frames, detect: Callable[[Photo], Detections]
) -> Generator[tuple[LiveFrame, Detections], None, None]:
    """One request at a time: a second would only grow older in the server's queue."""
    source = _open_source(run, frames)
    try:
        while newest := source.newest():
            yield newest, detect(newest.photo)
    finally:
        source.close()


async def _async_answers(
    start_run: Callable[[], Awaitable[Run]], frames: Frames | AsyncIterable[PhotoLike]
) -> AsyncGenerator[tuple[LiveFrame, Detections], None]:
    run = await start_run()
    source = _open_source(run, frames)
    waiter = ThreadPoolExecutor(1, "boxsieve live")  # a few silent cameras would fill the loop's own pool
    try:
        while newest := await asyncio.wrap_future(waiter.submit(source.newest)):
            yield newest, await run.detect(newest.photo)
    finally:
        waiter.shutdown(wait=False)
        await asyncio.to_thread(source.close)
