"""The Python models that boxsieve is compared with behind Triton. This file is their `model.py`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    """With `job` "nothing" it returns zeros, and with a class of `by_hand` it runs that on its `network.onnx`.

    Otherwise it runs that input's torchvision code on each request.
    """

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self._job = config["parameters"]["job"]["string_value"]
        self._zeros = {
            output["name"]: np.zeros((1, *output["dims"]), triton.triton_string_to_numpy(output["data_type"]))
            for output in config["output"]
        }
        if self._job == "nothing":
            return
        import torch

        from boxsieve.bench import by_hand, inputs, peers

        torch.set_num_threads(1)  # with its default the instances fight over the cores
        self._torch, self._peers = torch, peers
        self._anchors = torch.from_numpy(inputs.rpn(1, 0)["anchors"])
        detector = getattr(by_hand, self._job, None)
        self._detector = detector and detector(Path(__file__).with_name("network.onnx"))

    def execute(self, requests: list[Any]) -> list[Any]:
        answers = (self._zeros if self._job == "nothing" else self._answer(request) for request in requests)
        return [triton.InferenceResponse([triton.Tensor(*item) for item in answer.items()]) for answer in answers]

    def _answer(self, request: Any) -> dict[str, np.ndarray]:
        if self._detector:
            return self._detector.detect(request.inputs()[0].as_numpy().item())
        tensors = {tensor.name(): self._torch.from_dlpack(tensor) for tensor in request.inputs()}
        if self._job == "rpn":
            ((boxes, scores),) = self._peers.proposals(
                **tensors, anchors=self._anchors, before=6000, after=1000, iou=0.7
            )
            count_name, found = "rpn_rois_num", {"rpn_rois": boxes, "rpn_roi_probs": scores[:, None]}
        else:
            rows = self._torch.tensor([tensors["scores"].shape[1]])
            ((classes, indices, boxes, scores),) = self._peers.box_head(tensors["scores"][0], tensors["boxes"][0], rows)
            count_name, found = "num_detections", {"detection_classes": classes, "detection_indices": indices}
            found |= {"detection_boxes": boxes, "detection_scores": scores}
        answer = {name: zeros.copy() for name, zeros in self._zeros.items()}
        answer[count_name][0] = len(scores)
        for name, values in found.items():
            answer[name][0, : len(scores)] = values.numpy()
        return answer
