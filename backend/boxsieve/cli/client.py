"""The released client of one model, over `boxsieve.client`."""

import contextlib
from typing import Any, NamedTuple, Self

from boxsieve import client
from boxsieve.client.connection import check_url
from boxsieve.client.inputs import NamedBytes
from boxsieve.core.errors import BoxsieveError


class Detection(NamedTuple):
    label: str
    class_id: int
    score: float
    box: list[float]  # x1, y1, x2, y2


class Client:
    """One model of one server. `detect` may be called from several threads at once."""

    def __init__(self, url: str, model: str, parameters: dict[str, Any]) -> None:
        check_url(url)
        self._url, self.model, self.parameters = url, model, dict(parameters)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self.client = cleanup.enter_context(client.Client(self._url))
            self.max_batch_size = self.client.describe(self.model).max_batch_size
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def detect(self, photo: bytes, name: str) -> list[Detection]:
        """Raise `ValueError`, with the name, if the server gives no detections."""
        try:
            found = self.client.detect(self.model, NamedBytes(photo, name), parameters=self.parameters)
        except (BoxsieveError, TimeoutError) as error:
            raise ValueError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from error
        return [Detection(*each[:4]) for each in found]
