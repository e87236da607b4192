"""A host step gets real values, and steps on the GPU may come before and after it."""

import numpy as np
import pytest

from boxsieve.steps.model_config import TensorConfig
from boxsieve.steps.step import Request
from tests import emulator
from tests.serving.test_refusals_at_load import floats, load

GPU = 1
COUNT = TensorConfig("TYPE_INT32", (1,))


def wired(**tensors):
    """Each value is the fused model's name for a step's tensor, and its config."""
    return [{"name": name, "tensor": source, **each._asdict()} for name, (source, each) in tensors.items()]


@pytest.mark.parametrize("device_id", [None, GPU])
def test_an_operator_reads_what_a_finishing_step_wrote(device_id):
    boxes, scores = floats(3, 4), floats(3, 1)
    parameters = {
        "operator": "fused",
        "steps": ["corners", "nms"],
        "corners.operator": "corners",
        "corners.inputs": wired(num_detections=("count", COUNT), detection_boxes=("turned", floats(3, 5))),
        "corners.outputs": wired(detection_boxes=("upright", boxes), detection_corners=("points", floats(3, 4, 2))),
        "nms.operator": "efficient_nms",
        "nms.max_output_boxes": 3,
        "nms.inputs": wired(boxes=("upright", boxes), scores=("scores", scores)),
        "nms.outputs": wired(detection_boxes=("kept", boxes)),
    }
    tensors = {
        "count": np.int32([[3]]),
        "turned": np.float32([[[10, 10, 4, 8, 0], [10, 10, 4, 7, 0], [50, 50, 2, 2, 0]]]),
        "scores": np.float32([[[0.9], [0.8], [0.7]]]),
    }
    with emulator.install():
        inputs = {"count": COUNT, "turned": floats(3, 5), "scores": scores}
        model = load(parameters, inputs, {"kept": boxes}, device_id=device_id)
        batch = [tensors | {"count": np.int32([[4]])}, tensors]
        if device_id:
            batch = [{name: emulator.upload(array, GPU) for name, array in each.items()} for each in batch]
        emulator.device(GPU).reset_counts()
        refusal, answer = model.execute([Request(each, {}) for each in batch])
        assert emulator.device(GPU).waits == (2 if device_id else 0)

    assert "expected 0 to 3, got 4" in str(refusal)
    assert answer["kept"].tolist() == [[[8, 6, 12, 14], [49, 49, 51, 51], [0, 0, 0, 0]]]
