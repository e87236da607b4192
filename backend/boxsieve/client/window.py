"""The photos of a `detect_many` that have been taken and not yet answered, oldest first."""

import asyncio
import concurrent.futures
import os
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeAlias, TypeVar

from boxsieve.client.detections import Detections
from boxsieve.client.inputs import Photo, PhotoLike
from boxsieve.client.session import Run
from boxsieve.core.errors import BadTypeError

Outcome: TypeAlias = Detections | Exception
Future = TypeVar("Future", "asyncio.Future[Outcome]", "concurrent.futures.Future[Outcome]")

_PHOTO_ERRORS = (ValueError, TypeError, OSError)  # unlike a `BoxsieveError`, these leave the other photos a chance
_MOST_BYTES = 128 << 20  # of the photos in the window, unless one alone has more


class Window(Generic[Future]):
    """`start` runs a coroutine in the background. Leaving the `with` block cancels what has not finished."""

    def __init__(self, run: Run, start: Callable[[Coroutine[Any, Any, Outcome]], Future]) -> None:
        self._run = run
        self._start: Callable[[Coroutine[Any, Any, Outcome]], Future] = start
        self._started: deque[tuple[Future, int]] = deque()
        self._taken = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future, _bytes in self._started:
            future.cancel()

    def __bool__(self) -> bool:
        return bool(self._started)

    def read(self, photo: PhotoLike) -> Photo | Exception:
        self._taken += 1
        try:
            return self._run.read(photo, self._taken - 1)
        except _PHOTO_ERRORS as error:
            return error

    def must_yield_before(self, photo: Photo | Exception) -> bool:
        """A finished answer goes out at once, so that a slow source, such as a camera, does not hold it back."""
        if not self._started:
            return False
        held = sum(size for _, size in self._started) + self._bytes_needed(photo)
        return self.oldest.done() or len(self._started) >= self._run.in_flight or held > _MOST_BYTES

    def add(self, photo: Photo | Exception) -> None:
        self._started.append((self._start(self._outcome(photo)), self._bytes_needed(photo)))

    @property
    def oldest(self) -> Future:
        return self._started[0][0]

    def pop(self, outcome: Outcome, return_errors: bool) -> Any:
        """`outcome` is that of the oldest."""
        self._started.popleft()
        if isinstance(outcome, Exception):
            if not (return_errors and isinstance(outcome, _PHOTO_ERRORS)):
                raise outcome
            # Else a list of errors would hold their photos, through the frames of each exception in the chain.
            outcome.__traceback__ = outcome.__context__ = outcome.__cause__ = None
        return outcome

    def _bytes_needed(self, photo: Photo | Exception) -> int:
        return 0 if isinstance(photo, Exception) else self._run.bytes_needed(photo)

    async def _outcome(self, photo: Photo | Exception) -> Outcome:
        try:
            return photo if isinstance(photo, Exception) else await self._run.detect(photo)
        except Exception as error:
            return error


def check_is_many(photos: object) -> None:
    if isinstance(photos, str | bytes | os.PathLike):
        raise BadTypeError("photos", f"expected an iterable of photos, got one {type(photos).__name__}: call detect")
