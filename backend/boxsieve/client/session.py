"""The coroutines behind both clients: a model's description, one request, and a photo's requests."""

import asyncio
import math
import time
from collections.abc import Callable

from boxsieve.client.connection import CallError, Cause, Connection
from boxsieve.client.description import Description, NoModelError, read_description
from boxsieve.client.detections import Detections
from boxsieve.client.inputs import Photo, PhotoLike, read_photo
from boxsieve.client.merging import merge_views
from boxsieve.client.messages import read_response, write_request
from boxsieve.client.options import RequestOptions, positive
from boxsieve.client.retries import Retries
from boxsieve.client.tiles import Crop, encode_view, plan_views

# Less than a restart takes, so that a model which was exported anew never gets the earlier one's labels.
_FRESH_SECONDS = 1.0
_QUERY_SECONDS = 30  # no queue lies before a config, so this much silence is no server
_MOST_LOSSES = 3  # a photo that crashes its server must not keep it down
_TILE_PIXELS_IN_FLIGHT = 7_000_000  # of one photo, so that large tiles do not hold it several times over


class Session:
    def __init__(self, connection: Connection, retries: Retries) -> None:
        self.connection, self._retries = connection, retries
        self._described: dict[str, Description] = {}
        self._fresh_until: dict[str, float] = {}

    async def describe(self, model: str, photo: str | None = None) -> Description:
        return await self._retries.run(lambda seconds: self._description(model, seconds), photo)

    async def ask(
        self, model: str, name: str, size: tuple[int, int], encode: Callable[[], bytes], parameters: dict[str, str]
    ) -> Detections:
        """`encode` runs in a thread. While a request waits, only its final bytes are held."""
        written: dict[Description, bytes] = {}
        was_lost, losses = False, 0

        async def attempt(seconds: float) -> Detections:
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
                written[description] = await asyncio.to_thread(lambda: write_request(description, encode(), parameters))
            try:
                response = await self.connection.call("ModelInfer", written[description], seconds)
            except CallError as error:
                was_lost = error.cause is Cause.AWAY
                if error.cause is not Cause.BUSY:
                    self._fresh_until.pop(model, None)
                raise
            return read_response(description, response, size)

        return await self._retries.run(attempt, name)

    async def _description(self, model: str, seconds: float) -> Description:
        if time.monotonic() > self._fresh_until.get(model, -math.inf):
            try:
                self._described[model] = await read_description(self.connection, model, min(seconds, _QUERY_SECONDS))
            except NoModelError as error:
                if model in self._described:  # as while its server stops, or loads it again
                    raise CallError(Cause.NO_MODEL, str(error)) from error
                raise
            self._fresh_until[model] = time.monotonic() + _FRESH_SECONDS
        return self._described[model]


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
        if self._is_tiled(photo):
            views, found = await self._detect_in_views(photo)
            limit = self._options.parameters.get("max_detections")
            merged = await asyncio.to_thread(merge_views, views, found, photo.size)
            return merged if limit is None else merged[: int(float(limit))]
        return await self._ask(photo.name, photo.size, lambda: photo.encode(self._model.limits))

    def _is_tiled(self, photo: Photo) -> bool:
        return self._options.tile is not None and max(photo.size) > self._options.tile

    async def _detect_in_views(self, photo: Photo) -> tuple[list[Crop], list[Detections]]:
        (_, tile, overlap), limits = self._options, self._model.limits
        assert tile is not None
        views = plan_views(photo, tile, overlap, limits)
        pixels = await asyncio.to_thread(photo.decode)
        room = asyncio.Semaphore(max(_TILE_PIXELS_IN_FLIGHT // math.prod(views[1].size), 1))

        async def ask(view: Crop) -> Detections:
            async with room:
                return await self._ask(photo.name, view.size, lambda: encode_view(pixels, view, limits))

        requests = [asyncio.create_task(ask(view)) for view in views]
        try:
            return views, await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()

    async def _ask(self, name: str, size: tuple[int, int], encode: Callable[[], bytes]) -> Detections:
        async with self._places:
            return await self._session.ask(self._model.name, name, size, encode, self._options.parameters)
