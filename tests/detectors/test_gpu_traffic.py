"""What one batch of photos asks of a GPU, counted on the emulated device. The manual states these counts."""

from typing import NamedTuple

import numpy as np
import pytest

from boxsieve.steps.step import Request
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export
from tests.detectors.samples import as_request, encode, photo


class Traffic(NamedTuple):
    copies_to_the_gpu: int
    launches: int  # without the network's own
    fetches: int
    waits: int
    outputs_on_the_gpu: int  # Triton copies each to the host by itself, and waits for it


def answer_batch(server, name, tensors):
    """Each step of an ensemble gets the requests as one batch, as under load."""
    config = server.configs[name]
    if config.platform != "ensemble":
        return server.model(name).execute([Request(each, {}) for each in tensors])
    for step in config.ensemble_scheduling.step:
        inputs = [{key: each[source] for key, source in step.input_map.items()} for each in tensors]
        answers = server.model(step.model_name).execute([Request(x, {}, list(step.output_map)) for x in inputs])
        tensors = [
            each | {target: answer[key] for key, target in step.output_map.items()}
            for each, answer in zip(tensors, answers, strict=True)
        ]
    return [{output.name: each[output.name] for output in config.output} for each in tensors]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["--fuse"], Traffic(2, 6, 2, 1, 0)), ([], Traffic(2, 6, 2, 3, 0))],
    ids=["fused", "ensemble"],
)
def test_it_does_not_grow_with_the_batch(flags, expected, yolo_file, gpu, tmp_path):
    server = EmulatedServer(export(yolo_file, tmp_path / "models", *FOR_TENSORRT, *flags))
    request = as_request(encode(photo("coffee")))
    answer_batch(server, "yolo", [request])

    for batch in (1, 8):
        gpu.reset_counts()
        answers = answer_batch(server, "yolo", [request] * batch)

        left = sum(not isinstance(array, np.ndarray) for answer in answers for array in answer.values())
        assert Traffic(len(gpu.copies) + gpu.uploads, len(gpu.launches), gpu.fetches, gpu.waits, left) == expected
        assert all(answer["num_detections"] > 0 for answer in answers)
