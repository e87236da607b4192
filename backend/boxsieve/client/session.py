"""The coroutines behind both clients: a model's description, one request, and a photo's requests."""

import asyncio
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from boxsieve.client.connection import CallError, Cause, Connection
from boxsieve.client.description import Description, NoModelError, read_description
from boxsieve.client.detections import Detections
from boxsieve.client.inputs import Photo, PhotoLike, read_photo
from boxsieve.client.merging import merge_views
from boxsieve.client.messages import as_detections, read_response, revision_of, write_request
from boxsieve.client.options import RequestOptions, positive
from boxsieve.client.retries import Retries
from boxsieve.client.tiles import Crop, encode_view, plan_views
from boxsieve.photos.limits import PhotoLimits

Encoder = Callable[[PhotoLimits], bytes]

# Less than a restart takes, so that another server's revision of the same number never gets this one's labels.
_FRESH_SECONDS = 1.0
_QUERY_SECONDS = 30  # no queue lies before a config, so this much silence is no server
_MOST_LOSSES = 3  # a photo that crashes its server must not keep it down
_MOST_ROUNDS = 20  # of asking for a photo's tiles again, while the model keeps changing
_TILE_PIXELS_IN_FLIGHT = 7_000_000  # of one photo, so that large tiles do not hold it several times over


class _Answer(NamedTuple):
    model: Description  # of the revision that gave it
    found: Detections


class Session:
    def __init__(self, connection: Connection, retries: Retries) -> None:
        self.connection, self._retries = connection, retries
        # For each model, the descriptions read lately and until when they count as fresh. The newest is last.
        self._described: dict[str, list[tuple[Description, float]]] = {}

    async def describe(self, model: str, photo: str | None = None) -> Description:
        return await self._retries.run(lambda seconds: self._description(model, seconds), photo)

    def forget(self, model: str) -> None:
        if model in self._described:
            self._described[model] = []

    async def ask(
        self, model: str, name: str, size: tuple[int, int], encode: Encoder, parameters: dict[str, str]
    ) -> _Answer:
        """`encode` runs in a thread. While a request waits, only its final bytes are held."""
        written: dict[Description, bytes] = {}
        was_lost, losses = False, 0

        async def attempt(seconds: float) -> _Answer:
            nonlocal was_lost, losses
            try:
                description = await self._description(model, seconds)
            except CallError as error:  # only now is it certain that the server went down, and did not just refuse
                was_lost, losses = False, losses + was_lost
                if losses == _MOST_LOSSES:
                    cause = "it, or another photo in flight, may crash the server"
                    raise CallError(Cause.FAILED, f"the server went away {losses} times over it: {cause}") from error
                raise
            if description not in written:
                written.clear()
                written[description] = await asyncio.to_thread(
                    lambda: write_request(description, encode(description.limits), parameters)
                )
            try:
                response = await self.connection.call("ModelInfer", written[description], seconds)
            except CallError as error:
                was_lost = error.cause is Cause.AWAY
                if error.cause is not Cause.BUSY:
                    self.forget(model)
                raise
            answer = read_response(response)
            description = await self._author(answer, description, seconds)
            return _Answer(description, as_detections(description, answer, size))

        return await self._retries.run(attempt, name)

    async def _author(self, answer: Mapping[str, np.ndarray], asked: Description, seconds: float) -> Description:
        """Return the description of the revision that answered. If that is gone, or has more to give, ask again."""
        revision = revision_of(answer)
        author = asked if asked.fits(revision) else await self._description(asked.name, seconds, revision)
        if not author.fits(revision) or not answer.keys() >= set(author.outputs):
            self.forget(asked.name)
            raise CallError(Cause.CHANGED, f"revision {revision or 1} answered, and the config has {author.revision}")
        return author

    async def _description(self, model: str, seconds: float, revision: int | None = None) -> Description:
        for description, _ in reversed(self._fresh(model)):
            if revision is None or description.fits(revision):
                return description
        try:
            read = await read_description(self.connection, model, min(seconds, _QUERY_SECONDS), revision)
        except NoModelError as error:
            if model in self._described:  # as while its server stops, or loads it again
                raise CallError(Cause.NO_MODEL, str(error)) from error
            raise
        self._described[model] = [*self._fresh(model), (read, time.monotonic() + _FRESH_SECONDS)]
        return read

    def _fresh(self, model: str) -> list[tuple[Description, float]]:
        return [(each, until) for each, until in self._described.get(model, []) if time.monotonic() < until]


class Run:
    """Photos for one model, with the same options. They share `in_flight` places for their requests."""

    def __init__(self, session: Session, model: Description, options: RequestOptions, in_flight: int | None) -> None:
        self._session, self._model, self._options = session, model, options
        self.in_flight = model.in_flight if in_flight is None else positive("in_flight", in_flight)
        self._places = asyncio.Semaphore(self.in_flight)

    def read(self, photo: PhotoLike, index: int | None = None) -> Photo:
        """One of many is copied: a camera fills the same array again while the last frame is still on its way."""
        unnamed = "the photo" if index is None else f"photos[{index}]"
        return read_photo(photo, unnamed, copy=index is not None, most_bytes=self._model.limits.photo_bytes)

    def bytes_needed(self, photo: Photo) -> int:
        return photo.decoded_bytes if self._is_tiled(photo) else photo.held_bytes

    async def detect(self, photo: Photo) -> Detections:
        tried = [self._model.limits]
        while True:
            try:
                return await self._detect(photo, tried[-1])
            except ValueError as error:
                if "limit_photo_" not in str(error):
                    raise
                # The limits that count are those of the revision that would answer now.
                self._session.forget(self._model.name)
                self._model = await self._session.describe(self._model.name, photo.name)
                if self._model.limits in tried:
                    raise
                tried.append(self._model.limits)

    async def _detect(self, photo: Photo, limits: PhotoLimits) -> Detections:
        if not self._is_tiled(photo):
            return (await self._ask(photo.name, photo.size, photo.encode)).found
        views, found = await self._detect_in_views(photo, limits)
        limit = self._options.parameters.get("max_detections")
        merged = await asyncio.to_thread(merge_views, views, found, photo.size)
        return merged if limit is None else merged[: int(float(limit))]

    def _is_tiled(self, photo: Photo) -> bool:
        return self._options.tile is not None and max(photo.size) > self._options.tile

    async def _detect_in_views(self, photo: Photo, limits: PhotoLimits) -> tuple[list[Crop], list[Detections]]:
        """All answers are of one revision. If another takes over, it also gets the views that it has not seen."""
        _, tile, overlap = self._options
        assert tile is not None
        views = plan_views(photo, tile, overlap, limits)
        pixels = await asyncio.to_thread(photo.decode)
        room = asyncio.Semaphore(max(_TILE_PIXELS_IN_FLIGHT // math.prod(views[1].size), 1))
        found: dict[tuple[Description, int], dict[Crop, Detections]] = defaultdict(dict)

        async def ask(view: Crop) -> dict[Crop, Detections]:
            async with room:
                answer = await self._ask(photo.name, view.size, functools.partial(encode_view, pixels, view))
            of_revision = found[answer.model, answer.found.revision]
            of_revision[view] = answer.found
            return of_revision

        fullest: dict[Crop, Detections] = {}
        for _ in range(_MOST_ROUNDS):
            requests = [asyncio.create_task(ask(view)) for view in views if view not in fullest]
            try:
                fullest = max(await asyncio.gather(*requests), key=len)
            finally:
                for request in requests:
                    request.cancel()
            if all(view in fullest for view in views):
                return views, [fullest[view] for view in views]
        raise TimeoutError(f"{photo.name}: the model changed too often for one revision to answer all its tiles")

    async def _ask(self, name: str, size: tuple[int, int], encode: Encoder) -> _Answer:
        async with self._places:
            return await self._session.ask(self._model.name, name, size, encode, self._options.parameters)
