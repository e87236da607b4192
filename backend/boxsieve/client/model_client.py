"""A gRPC client of a photo ensemble."""

import json
from typing import Any, NamedTuple, Self

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from boxsieve.core.errors import BoxsieveError

_CONNECT_SECONDS = 30
_OUTPUTS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes")
# The output, how many axes a detection has in it, and the last sizes.
# A graph's own outputs pass through, and may have these names too.
_WHERE_GIVEN = {
    "keypoints": ("detection_keypoints", 2, [3]),
    "corners": ("detection_corners", 2, [4, 2]),
    "mask": ("detection_masks", 0, []),
}


class Detection(NamedTuple):
    label: str
    class_id: int
    score: float
    box: list[float]  # x1, y1, x2, y2
    keypoints: list[list[float]] | None = None  # x, y, confidence
    corners: list[list[float]] | None = None  # x, y of an oriented box
    mask: bytes | None = None  # COCO's compressed run lengths, at the photo's size


class Client:
    """One model of one server. `detect` may be called from several threads at once."""

    def __init__(self, url: str, model: str, parameters: dict[str, Any]) -> None:
        if "://" in url:
            raise BoxsieveError(
                f"--url: expected the host and port of Triton's gRPC service, as in localhost:8001, got {url}"
            )
        self._url, self._model = url, model
        # Older clients cannot send a float, and the backend reads numbers from strings too.
        self._parameters = {name: str(value) for name, value in parameters.items() if value is not None}

    def __enter__(self) -> Self:
        self._triton = triton.InferenceServerClient(self._url)
        config = self._read_config()
        self.max_batch_size = max(int(config.max_batch_size), 1)
        self._further = _further_results(config)
        names = config.parameters["class_names"].string_value
        try:
            self._class_names = dict(enumerate(json.loads(names or "[]")))
        except (ValueError, TypeError) as error:
            raise BoxsieveError(f"{self._model}'s parameter class_names is not a JSON list: {error}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._triton.close()  # cancels the requests in flight

    def detect(self, photo: bytes, name: str) -> list[Detection]:
        """Raise `ValueError`, with the name, if the server gives no detections."""
        image = triton.InferInput("image", [1, 1], "BYTES")
        image.set_data_from_numpy(np.array([[photo]], dtype=object))
        outputs = [triton.InferRequestedOutput(each) for each in (*_OUTPUTS, *self._further.values())]
        try:
            result = self._triton.infer(self._model, [image], outputs=outputs, parameters=self._parameters)
        except InferenceServerException as error:
            raise ValueError(f"{name}: {error.message()}") from error
        (count,), boxes, scores, classes = (result.as_numpy(each)[0].tolist() for each in _OUTPUTS)
        further = {field: result.as_numpy(each)[0, :count].tolist() for field, each in self._further.items()}
        return [
            Detection(
                str(self._class_names.get(class_id, class_id)),
                class_id,
                score,
                box,
                **{field: rows[row] for field, rows in further.items()},
            )
            for row, (box, score, class_id) in enumerate(zip(boxes[:count], scores, classes, strict=False))
        ]

    def _read_config(self) -> Any:
        try:
            is_ready = self._triton.is_model_ready(self._model, client_timeout=_CONNECT_SECONDS)
            if is_ready and _takes_photos(config := self._config_of(self._model)):
                return config
            index = self._triton.get_model_repository_index(client_timeout=_CONNECT_SECONDS)
            ready = sorted({model.name for model in index.models if model.state == "READY"})
            suitable = [name for name in ready if _takes_photos(self._config_of(name))]
        except InferenceServerException as error:
            raise BoxsieveError(
                f"no Triton gRPC service answers at {self._url}: start one with boxsieve serve, or pass --url "
                f"({error.message()})"
            ) from error
        raise BoxsieveError(
            f"{self._url} has no model {self._model!r} that detects in photos: "
            f"it has {', '.join(suitable) or 'none, so write one with boxsieve export'}"
        )

    def _config_of(self, model: str) -> Any:
        return self._triton.get_model_config(model, client_timeout=_CONNECT_SECONDS).config


def _further_results(config: Any) -> dict[str, str]:
    dims = {each.name: list(each.dims) for each in config.output}
    rows = dims["detection_scores"]
    return {
        field: name
        for field, (name, axes, last) in _WHERE_GIVEN.items()
        if len(given := dims.get(name, [])) == 1 + axes and given[:1] + given[len(given) - len(last) :] == rows + last
    }


def _takes_photos(config: Any) -> bool:
    return [each.name for each in config.input] == ["image"] and {each.name for each in config.output} >= set(_OUTPUTS)
