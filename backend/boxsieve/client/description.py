"""What a server's config says about a model that detects in photos."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tritonclient.grpc import model_config_pb2, service_pb2

from boxsieve.client.connection import CallError, Cause, Connection
from boxsieve.core.errors import BoxsieveError
from boxsieve.photos.limits import PhotoLimits

INPUT, REVISION = "image", "revision"
ROWS_PREFIX = "detection_"
_OUTPUTS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes")
# How many axes a detection has in each, and the last sizes.
# A graph's own outputs pass through, and may have these names too.
_WHERE_GIVEN = {"detection_keypoints": (2, [3]), "detection_corners": (2, [4, 2]), "detection_masks": (0, [])}
_EXTRAS = "detection_extras"
_MOST_READS = 4  # of a config that changes meanwhile, or that comes from any of a balancer's servers
_FEWEST_IN_FLIGHT = 4  # even with a batch of one, an ensemble's steps work on different photos at once
_MOST_IN_FLIGHT = 32  # within the queue of an exported network


class NoModelError(BoxsieveError):
    pass


class Classifier(NamedTuple):
    """An attached network with class names."""

    name: str
    labels: tuple[str, ...]
    for_classes: tuple[int, ...] | None  # the detector's, on which it runs


class Description(NamedTuple):
    name: str
    labels: tuple[str, ...]  # by class id, and empty if the model has none
    outputs: tuple[str, ...]  # those that a client hands over
    max_batch_size: int
    limits: PhotoLimits
    max_detections: int | None = None  # in one answer, where the config says so
    revision: int | None = 1  # None for a user's ensemble that passes on the revision of a model within it
    attributes: tuple[str, ...] = ()  # each X whose output detection_X has a row for each detection
    classifiers: tuple[Classifier, ...] = ()
    finished: tuple[str, ...] = ()  # the outputs that hold keypoints, corners or masks, not only their names

    @property
    def has_keypoints(self) -> bool:
        return "detection_keypoints" in self.finished

    @property
    def has_corners(self) -> bool:
        return "detection_corners" in self.finished

    @property
    def has_masks(self) -> bool:
        return "detection_masks" in self.finished

    @property
    def in_flight(self) -> int:
        """How many requests keep the model busy: one batch runs while the next one fills."""
        return min(max(2 * self.max_batch_size, _FEWEST_IN_FLIGHT), _MOST_IN_FLIGHT)

    def label(self, class_id: int) -> str:
        return self.labels[class_id] if 0 <= class_id < len(self.labels) else str(class_id)

    def fits(self, revision: int | None) -> bool:
        """Whether an answer that has this revision, or none, comes from the model described here."""
        if REVISION not in self.outputs or revision is None:
            return REVISION not in self.outputs and revision is None
        return self.revision in (None, revision)


async def read_description(connection: Connection, model: str, seconds: float, revision: int | None) -> Description:
    """With `revision`, look for that one, and return another if it is gone."""
    for reads_left in reversed(range(_MOST_READS)):
        config = await _config_of(connection, model, seconds)
        if not _takes_photos(config):
            suitable = ", ".join(await _photo_models(connection, seconds)) or "none, so write one with boxsieve export"
            raise NoModelError(f"{connection.url} has no model {model!r} that detects in photos: it has {suitable}")
        if reads_left and revision not in (None, _revision(config)):
            continue
        reader = await _photo_reader(connection, config, seconds)
        if reader is config or await _config_of(connection, model, seconds) == config:  # so both are of one revision
            break
    rows = next(each.dims[-1] for each in config.output if each.name == "detection_scores")
    outputs, attributes, finished = _outputs(config)
    return Description(
        model,
        _parameter(config, "class_names", lambda names: tuple(map(str, names))) or (),
        outputs,
        max(config.max_batch_size, 1),
        _limits(reader),
        max(rows, 0) or None,
        _revision(config),
        attributes,
        _parameter(config, "attached", _classifiers) or (),
        finished,
    )


async def _photo_reader(connection: Connection, config: Any, seconds: float) -> Any:
    """Return the config of the step that decodes the photo, which may lie in an ensemble within the ensemble."""
    while steps := [step for step in config.ensemble_scheduling.step if INPUT in step.input_map.values()]:
        config = await _config_of(connection, steps[0].model_name, seconds)
    return config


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
    # A name with "@" is a revision's own, behind the public one.
    names = sorted({model.name for model in index.models if "@" not in model.name})
    return [name for name in names if _takes_photos(await _config_of(connection, name, seconds))]


def _takes_photos(config: Any) -> bool:
    return [each.name for each in config.input] == [INPUT] and {each.name for each in config.output} >= set(_OUTPUTS)


def _parameter(config: Any, name: str, read: Callable[[Any], Any]) -> Any:
    """Return None for one that is absent. Each holds JSON."""
    if name not in config.parameters or not (text := config.parameters[name].string_value):
        return None
    try:
        return read(json.loads(text))
    except (ValueError, TypeError, AttributeError) as error:
        raise BoxsieveError(f"{config.name}'s parameter {name} is not JSON as export writes it: {error}") from error


def _revision(config: Any) -> int | None:
    """A model from before there were revisions counts as the first."""
    return _parameter(config, REVISION, int) or (None if any(each.name == REVISION for each in config.output) else 1)


def _classifiers(attached: dict[str, Any]) -> tuple[Classifier, ...]:
    return tuple(
        Classifier(name, tuple(map(str, labels)), tuple(map(int, each.get("for_classes") or ())) or None)
        for name, each in attached.items()
        if (labels := each.get("class_names"))
    )


def _outputs(config: Any) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Return the outputs to hand over, and among them the attributes and the finished ones.

    Left out is only what the server has already made into keypoints, corners or masks, and NMS's own indices.
    """
    dims = {each.name: list(each.dims) for each in config.output}
    rows = dims["detection_scores"]
    per_row = [name for name, given in dims.items() if name.startswith(ROWS_PREFIX) and given[:1] in (rows, [-1])]
    finished = [
        name
        for name, (axes, last) in _WHERE_GIVEN.items()
        if name in per_row and len(dims[name]) == 1 + axes and dims[name][1 + axes - len(last) :] == last
    ]
    left_out = {"detection_indices", _EXTRAS} if finished else {"detection_indices"}
    if "detection_masks" in finished and _EXTRAS in dims:  # the prototypes come first, under their graph's own name
        left_out.update([name for name in dims if name not in per_row and len(dims[name]) == 3][:1])
    attributes = (name.removeprefix(ROWS_PREFIX) for name in per_row if name not in (*_OUTPUTS, *finished, *left_out))
    return tuple(name for name in dims if name not in left_out), tuple(attributes), tuple(finished)


def _limits(config: Any) -> PhotoLimits:
    """In a fused model, the step's own limit goes before the model's."""
    keys = {prefix + name: name for prefix in ("limit_", "preprocess.limit_") for name in PhotoLimits._fields}
    given = {name: config.parameters[key].string_value for key, name in keys.items() if key in config.parameters}
    return PhotoLimits(**{name: int(json.loads(text)) for name, text in given.items()})
