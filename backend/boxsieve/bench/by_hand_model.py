"""What people write by hand, as a Python model. This is its `model.py`."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        import torch

        from boxsieve.bench import by_hand

        torch.set_num_threads(1)  # with its default the instances fight over the cores
        recipe = json.loads(arguments["model_config"])["parameters"]["recipe"]["string_value"]
        self._detector = getattr(by_hand, recipe)(Path(__file__).with_name("network.onnx"))

    def execute(self, requests: list[Any]) -> list[Any]:
        answers = (self._detector.detect(request.inputs()[0].as_numpy().item()) for request in requests)
        return [triton.InferenceResponse([triton.Tensor(*item) for item in answer.items()]) for answer in answers]
