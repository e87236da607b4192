"""A photo as Triton's request, and its response as `Detections`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import InferResult, service_pb2

from boxsieve.client.description import INPUT, REVISION, ROWS_PREFIX, Description
from boxsieve.client.detections import Detections


def write_request(model: Description, encoded: bytes, parameters: Mapping[str, str]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model.name)
    request.inputs.add(name=INPUT, datatype="BYTES", shape=[1, 1])
    request.raw_input_contents.append(len(encoded).to_bytes(4, "little") + encoded)
    if REVISION in model.outputs:  # else ask for all: only that shows it if a revision has taken the model's place
        for name in model.outputs:
            request.outputs.add(name=name)
    for name, value in parameters.items():
        request.parameters[name].string_param = value
    return request.SerializeToString()


def read_response(response: Any) -> dict[str, np.ndarray]:
    """Return each output for the one photo. They are read-only."""
    result = InferResult(response)
    arrays = {each.name: result.as_numpy(each.name) for each in response.outputs}
    return {name: array[0, ...] if array.shape[:1] == (1,) else array for name, array in arrays.items()}


def revision_of(answer: Mapping[str, np.ndarray]) -> int | None:
    return int(answer[REVISION].item()) if REVISION in answer else None


def as_detections(model: Description, answer: Mapping[str, np.ndarray], size: tuple[int, int]) -> Detections:
    """`answer` has all of the model's outputs."""
    left = {name: answer[name] for name in model.outputs if name != REVISION}
    count = left.pop("num_detections").item()

    def rows(name: str) -> np.ndarray:
        return np.array(left.pop(ROWS_PREFIX + name)[:count])  # a copy, which does not hold the padding

    class_ids = rows("classes").astype(np.int32)  # TensorFlow's NMS gives floats
    # Where the config leaves the number of rows open, only the answer tells whether they are the detections'.
    limit = len(answer["detection_scores"])
    return Detections(
        *size,
        boxes=rows("boxes"),
        scores=rows("scores"),
        class_ids=class_ids,
        labels=[model.label(class_id) for class_id in class_ids.tolist()],
        keypoints=rows("keypoints") if model.has_keypoints else None,
        corners=rows("corners") if model.has_corners else None,
        run_lengths=rows("masks").tolist() if model.has_masks else None,
        revision=revision_of(answer) or 1,
        attributes={name: rows(name) for name in model.attributes if len(answer[ROWS_PREFIX + name]) in (limit, count)},
        outputs={name: np.array(array) for name, array in left.items()},
        classifiers=model.classifiers,
    )
