"""Asking again while a server is busy or away, and the errors that a caller gets when that ends."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from boxsieve.client.connection import CallError, Cause, Connection
from boxsieve.core.errors import BadValueError, BoxsieveError

Result = TypeVar("Result")

DEADLINE_SECONDS = 300.0  # a large detector on a CPU can take minutes over a batch
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_SHORTEST_TRY_SECONDS = 1.0  # so that the last try can still be answered

_log = logging.getLogger("boxsieve.client")
_jitter = random.Random()  # a program that seeds `random` must not make its clients retry in step


class Retries:
    def __init__(self, connection: Connection, deadline: float, wait: bool) -> None:
        if not deadline > 0:
            raise BadValueError("deadline", f"expected a positive number of seconds, got {deadline}")
        self._connection, self._deadline, self._waits_for_start = connection, deadline, wait
        self._is_away, self._running = False, 0

    async def run(self, attempt: Callable[[float], Awaitable[Result]], photo: str | None = None) -> Result:
        """`attempt` gets the seconds that it may take. An error starts with `photo`.

        A request may have to wait for all that this client has on their way, so each of those adds a deadline.
        """
        self._running += 1
        try:
            return await self._run_until(time.monotonic() + self._running * self._deadline, attempt, photo)
        finally:
            self._running -= 1

    async def _run_until(self, end: float, attempt: Callable[[float], Awaitable[Result]], photo: str | None) -> Result:
        pause, back_by = _FIRST_PAUSE_SECONDS, math.inf
        while True:
            try:
                result = await attempt(max(end - time.monotonic(), _SHORTEST_TRY_SECONDS))
            except CallError as error:
                # A server that is away works on no other request, so it gets one deadline.
                back_by = math.inf if error.cause is Cause.BUSY else min(back_by, time.monotonic() + self._deadline)
                if not self._may_pass(error) or (left := min(end, back_by) - time.monotonic()) <= 0:
                    raise self._final(error, photo) from None
                self._log_retry(error, photo)
            else:
                self._is_away = False
                return result
            await asyncio.sleep(min(_jitter.uniform(pause / 2, pause), left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _may_pass(self, error: CallError) -> bool:
        if error.cause in (Cause.AWAY, Cause.SILENT):  # an address that has never answered is more likely wrong
            return self._connection.has_answered or self._waits_for_start
        return error.cause in (Cause.BUSY, Cause.NO_MODEL, Cause.CHANGED)

    def _log_retry(self, error: CallError, photo: str | None) -> None:
        _log.debug("%s: trying again (%s)", photo or self._connection.url, error)
        if error.cause not in (Cause.BUSY, Cause.CHANGED) and self._connection.has_answered and not self._is_away:
            self._is_away = True
            _log.warning("%s is away: trying again for up to %g s (%s)", self._connection.url, self._deadline, error)

    def _final(self, error: CallError, photo: str | None) -> Exception:
        """A `BoxsieveError` is one that every other photo would meet too."""
        url, start, within = self._connection.url, f"{photo}: " if photo else "", f"{self._deadline:g} s"
        if error.cause is Cause.DENIED:
            return BoxsieveError(f"{start}{url} denied the request: check the headers ({error})")
        if not self._connection.has_answered:
            advice = "start one with boxsieve serve, or check the URL and the TLS settings"
            return BoxsieveError(f"{start}no Triton gRPC service answers at {url}: {advice} ({error})")
        if error.cause is Cause.AWAY:
            return BoxsieveError(f"{start}{url} did not come back within {within} ({error})")
        if error.cause is Cause.NO_MODEL:
            return BoxsieveError(f"{start}the model did not come back within {within} ({error})")
        if error.cause is Cause.CHANGED:
            return BoxsieveError(f"{start}for {within}, no answer fitted the model's config ({error})")
        if error.cause is Cause.BUSY:
            return TimeoutError(f"{start}{url} was still too busy after {within} ({error})")
        if error.cause is Cause.SILENT:
            return TimeoutError(f"{start}{url} gave no answer in time")
        return ValueError(f"{start}{error}") if photo else BoxsieveError(f"{url}: {error}")
