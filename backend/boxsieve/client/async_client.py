"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import Any, Self, Unpack

from boxsieve.client.connection import Connection, Tls
from boxsieve.client.description import Description
from boxsieve.client.detections import Detections
from boxsieve.client.inputs import PhotoLike
from boxsieve.client.live import AsyncLiveAnswers, Frames
from boxsieve.client.options import DetectKeywords, read_options
from boxsieve.client.retries import DEADLINE_SECONDS, Retries
from boxsieve.client.session import Run, Session
from boxsieve.client.window import Window, check_is_many

URL = "localhost:8001"


class AsyncClient:
    """As `Client`, with coroutines. Files are read and pixels encoded in threads, so the loop is not held up."""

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
        connection = Connection(url, headers or {}, tls, trusted_network)
        self._session = Session(connection, Retries(connection, deadline, wait))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.connection.close()

    async def describe(self, model: str) -> Description:
        return await self._session.describe(model)

    async def detect(self, model: str, photo: PhotoLike, **keywords: Unpack[DetectKeywords]) -> Detections:
        run = await self._run(model, keywords)
        return await run.detect(await asyncio.to_thread(run.read, photo))

    async def detect_many(
        self,
        model: str,
        photos: Iterable[PhotoLike] | AsyncIterable[PhotoLike],
        *,
        in_flight: int | None = None,
        return_errors: bool = False,
        **keywords: Unpack[DetectKeywords],
    ) -> AsyncGenerator[Any, None]:
        check_is_many(photos)
        source, end = aiter(photos) if isinstance(photos, AsyncIterable) else _as_async(photos), None
        with Window(await self._run(model, keywords, in_flight), asyncio.create_task) as window:
            while end is None:
                try:
                    photo = await asyncio.to_thread(window.read, await anext(source))
                except Exception as error:
                    end = error
                    continue
                while window.must_yield_before(photo):
                    yield window.pop(await window.oldest, return_errors)
                window.add(photo)
            while window:
                yield window.pop(await window.oldest, return_errors)
        if not isinstance(end, StopAsyncIteration):
            raise end

    def detect_live(
        self, model: str, frames: Frames | AsyncIterable[PhotoLike], **keywords: Unpack[DetectKeywords]
    ) -> AsyncLiveAnswers:
        return AsyncLiveAnswers(lambda: self._run(model, keywords), frames)

    async def _run(self, model: str, keywords: DetectKeywords, in_flight: int | None = None) -> Run:
        options = read_options(keywords)
        return Run(self._session, await self.describe(model), options, in_flight)


async def _as_async(photos: Iterable[PhotoLike]) -> AsyncIterator[PhotoLike]:
    for photo in photos:
        yield photo
