"""The blocking client: the coroutines of the asyncio one, on a loop in a thread of its own."""

import asyncio
import concurrent.futures
import os
import threading
import weakref
from collections.abc import Coroutine, Generator, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from boxsieve.client.async_client import URL, AsyncClient
from boxsieve.client.connection import Tls
from boxsieve.client.description import Description
from boxsieve.client.detections import Detections
from boxsieve.client.inputs import PhotoLike
from boxsieve.client.live import Frames, LiveAnswers
from boxsieve.client.options import DetectKeywords
from boxsieve.client.retries import DEADLINE_SECONDS
from boxsieve.client.window import Outcome, Window, check_is_many
from boxsieve.core.errors import BoxsieveError

Result = TypeVar("Result")


class Client:
    """Triton's gRPC service at `url`, as "host:port". Any number of threads may share one.

    `tls` is True, or a `Tls` with files. `headers` go with every call, and leave this machine only with `tls` or
    `trusted_network`.

    A request that meets a full queue, a timeout in one, or a server that went away is sent again. It has `deadline`
    seconds in all, and as many again for each request of this client that is ahead of it. An address that has never
    answered fails at once, unless `wait` says that its server may still be starting.
    """

    def __init__(
        self,
        url: str = URL,
        *,
        headers: Mapping[str, str] | None = None,
        tls: Tls | bool = False,
        trusted_network: bool = False,
        deadline: float = DEADLINE_SECONDS,
        wait: bool = False,
    ) -> None:
        self._client = AsyncClient(
            url, headers=headers, tls=tls, trusted_network=trusted_network, deadline=deadline, wait=wait
        )
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._thread = threading.Thread(target=_run_loop, args=(self._loop, self._client), name="boxsieve", daemon=True)
        self._thread.start()
        self._process = os.getpid()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        self._stop.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Other threads' calls that have not finished raise `BoxsieveError`."""
        with self._lock:
            self._stop()
        self._thread.join()

    def describe(self, model: str) -> Description:
        """Return a model's labels, and which outputs it has."""
        return _result(self._start(self._client.describe(model)))

    def detect(self, model: str, photo: PhotoLike, **keywords: Unpack[DetectKeywords]) -> Detections:
        """`photo` is a path, encoded bytes, a binary file, a PIL image, or an RGB uint8 array [H,W,3].

        The keywords are `score_threshold`, `iou_threshold`, `max_detections`, `tile` and `tile_overlap`.
        """
        return _result(self._start(self._client.detect(model, photo, **keywords)))

    @overload
    def detect_many(
        self,
        model: str,
        photos: Iterable[PhotoLike],
        *,
        in_flight: int | None = None,
        return_errors: Literal[False] = False,
        **keywords: Unpack[DetectKeywords],
    ) -> Generator[Detections, None, None]: ...

    @overload
    def detect_many(
        self,
        model: str,
        photos: Iterable[PhotoLike],
        *,
        in_flight: int | None = None,
        return_errors: bool,
        **keywords: Unpack[DetectKeywords],
    ) -> Generator[Outcome, None, None]: ...

    def detect_many(
        self,
        model: str,
        photos: Iterable[PhotoLike],
        *,
        in_flight: int | None = None,
        return_errors: bool = False,
        **keywords: Unpack[DetectKeywords],
    ) -> Generator[Outcome, None, None]:
        """Yield `detect` of each photo, in order, with up to `in_flight` requests on their way: by default two batches.

        With `return_errors`, a photo that fails yields its error. If `photos` itself raises, the earlier photos'
        answers come first. Closing the generator cancels the rest.
        """
        check_is_many(photos)
        source, end = iter(photos), None
        with Window(_result(self._start(self._client._run(model, keywords, in_flight))), self._start) as window:
            while end is None:
                try:
                    photo = window.read(next(source))
                except Exception as error:
                    end = error
                    continue
                while window.must_yield_before(photo):
                    yield window.pop(_result(window.oldest), return_errors)
                window.add(photo)
            while window:
                yield window.pop(_result(window.oldest), return_errors)
        if not isinstance(end, StopIteration):
            raise end

    def detect_live(self, model: str, frames: Frames, **keywords: Unpack[DetectKeywords]) -> LiveAnswers:
        """Yield `(frame, found)`, always for the newest frame. Those that came in between are dropped, and counted.

        `frames` is an iterable, which a thread reads at its own pace, and `frame` the object that it gave. Or it is an
        RTSP or HTTP URL or a camera such as "/dev/video0", and `frame` an RGB uint8 array [H,W,3].
        """
        run = _result(self._start(self._client._run(model, keywords)))
        return LiveAnswers(run, frames, lambda photo: _result(self._start(run.detect(photo))))

    def _start(self, coroutine: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
        if os.getpid() != self._process:  # the loop's thread is not there, so the call would wait forever
            coroutine.close()
            raise BoxsieveError("the client was made before this process forked: make one in each process")
        with self._lock:
            if self._stop.alive:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        raise BoxsieveError("the client is closed")


def _result(future: concurrent.futures.Future[Result]) -> Result:
    try:
        return future.result()
    except concurrent.futures.CancelledError:
        raise BoxsieveError("the client is closed") from None
    finally:
        future.cancel()  # after Ctrl-C


def _run_loop(loop: asyncio.AbstractEventLoop, client: AsyncClient) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which cancels what is left
        loop.run_forever()
        runner.run(client.close())
