"""What a server's config says about a model that detects in photos."""

import json
from typing import Any, NamedTuple

from tritonclient.grpc import model_config_pb2, service_pb2

from boxsieve.client.connection import CallError, Cause, Connection
from boxsieve.core.errors import BoxsieveError
from boxsieve.photos.limits import PhotoLimits

INPUT = "image"
_OUTPUTS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes")
# How many axes a detection has in each, and the last sizes.
# A graph's own outputs pass through, and may have these names too.
_WHERE_GIVEN = {"detection_keypoints": (2, [3]), "detection_corners": (2, [4, 2]), "detection_masks": (0, [])}
_FEWEST_IN_FLIGHT = 4  # even with a batch of one, an ensemble's steps work on different photos at once
_MOST_IN_FLIGHT = 32  # within the queue of an exported network


class NoModelError(BoxsieveError):
    pass


class Description(NamedTuple):
    name: str
    labels: tuple[str, ...]  # by class id, and empty if the model has none
    outputs: tuple[str, ...]  # those that a client asks for
    max_batch_size: int
    limits: PhotoLimits
    max_detections: int | None = None  # in one answer, where the config says so

    @property
    def has_keypoints(self) -> bool:
        return "detection_keypoints" in self.outputs

    @property
    def has_corners(self) -> bool:
        return "detection_corners" in self.outputs

    @property
    def has_masks(self) -> bool:
        return "detection_masks" in self.outputs

    @property
    def in_flight(self) -> int:
        """How many requests keep the model busy: one batch runs while the next one fills."""
        return min(max(2 * self.max_batch_size, _FEWEST_IN_FLIGHT), _MOST_IN_FLIGHT)

    def label(self, class_id: int) -> str:
        return self.labels[class_id] if 0 <= class_id < len(self.labels) else str(class_id)


async def read_description(connection: Connection, model: str, seconds: float) -> Description:
    config = await _config_of(connection, model, seconds)
    if not _takes_photos(config):
        suitable = ", ".join(await _photo_models(connection, seconds)) or "none, so write one with boxsieve export"
        raise NoModelError(f"{connection.url} has no model {model!r} that detects in photos: it has {suitable}")
    readers = [step.model_name for step in config.ensemble_scheduling.step if INPUT in step.input_map.values()]
    reader = await _config_of(connection, readers[0], seconds) if readers else config
    rows = next(each.dims[-1] for each in config.output if each.name == "detection_scores")
    batch_size = max(config.max_batch_size, 1)
    return Description(model, _labels(config), _outputs(config), batch_size, _limits(reader), max(rows, 0) or None)


async def _config_of(connection: Connection, model: str, seconds: float) -> Any:
    """A model that the server lacks has an empty one."""
    try:
        return (await connection.call("ModelConfig", service_pb2.ModelConfigRequest(name=model), seconds)).config
    except CallError as error:
        if error.cause is not Cause.NO_MODEL:
            raise
        return model_config_pb2.ModelConfig()


async def _photo_models(connection: Connection, seconds: float) -> list[str]:
    index = await connection.call("RepositoryIndex", service_pb2.RepositoryIndexRequest(ready=True), seconds)
    names = sorted({model.name for model in index.models})
    return [name for name in names if _takes_photos(await _config_of(connection, name, seconds))]


def _takes_photos(config: Any) -> bool:
    return [each.name for each in config.input] == [INPUT] and {each.name for each in config.output} >= set(_OUTPUTS)


def _labels(config: Any) -> tuple[str, ...]:
    try:
        return tuple(map(str, json.loads(config.parameters["class_names"].string_value or "[]")))
    except (ValueError, TypeError) as error:
        raise BoxsieveError(f"{config.name}'s parameter class_names is not a JSON list: {error}") from error


def _outputs(config: Any) -> tuple[str, ...]:
    dims = {each.name: list(each.dims) for each in config.output}
    rows = dims["detection_scores"]
    return _OUTPUTS + tuple(
        name
        for name, (axes, last) in _WHERE_GIVEN.items()
        if len(given := dims.get(name, [])) == 1 + axes and given[:1] + given[len(given) - len(last) :] == rows + last
    )


def _limits(config: Any) -> PhotoLimits:
    """In a fused model, the step's own limit goes before the model's."""
    keys = {prefix + name: name for prefix in ("limit_", "preprocess.limit_") for name in PhotoLimits._fields}
    given = {name: config.parameters[key].string_value for key, name in keys.items() if key in config.parameters}
    return PhotoLimits(**{name: int(json.loads(text)) for name, text in given.items()})
