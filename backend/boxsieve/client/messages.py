"""A photo as Triton's request, and its response as `Detections`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import InferResult, service_pb2

from boxsieve.client.description import INPUT, Description
from boxsieve.client.detections import Detections


def write_request(model: Description, encoded: bytes, parameters: Mapping[str, str]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model.name)
    request.inputs.add(name=INPUT, datatype="BYTES", shape=[1, 1])
    request.raw_input_contents.append(len(encoded).to_bytes(4, "little") + encoded)
    for name in model.outputs:
        request.outputs.add(name=name)
    for name, value in parameters.items():
        request.parameters[name].string_param = value
    return request.SerializeToString()


def read_response(model: Description, response: Any, size: tuple[int, int]) -> Detections:
    result = InferResult(response)
    count = result.as_numpy("num_detections").item()
    # Copies, since the response's arrays are read-only and hold their padding.
    found = {name: np.array(result.as_numpy(name)[0, :count]) for name in model.outputs}
    class_ids = found["detection_classes"].astype(np.int32)  # TensorFlow's NMS gives floats
    return Detections(
        *size,
        boxes=found["detection_boxes"],
        scores=found["detection_scores"],
        class_ids=class_ids,
        labels=[model.label(class_id) for class_id in class_ids.tolist()],
        keypoints=found.get("detection_keypoints"),
        corners=found.get("detection_corners"),
        run_lengths=found["detection_masks"].tolist() if model.has_masks else None,
    )
