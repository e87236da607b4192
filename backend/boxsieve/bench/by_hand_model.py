"""What people write by hand: OpenCV, ONNX Runtime and torchvision's NMS in a Python model. This is its `model.py`."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        import onnxruntime
        import torch
        import torchvision

        from boxsieve.bench.photo_models import OPTIONS, prepare_in_process

        torch.set_num_threads(1)  # with its default, and ONNX Runtime's spinning, the instances fight over the cores
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(Path(__file__).with_name("head.onnx"), options)
        self._torch, self._ops, self._prepare, self._options = torch, torchvision.ops, prepare_in_process, OPTIONS

    def execute(self, requests: list[Any]) -> list[Any]:
        answers = (self._answer(request.inputs()[0].as_numpy().item()) for request in requests)
        return [triton.InferenceResponse([triton.Tensor(*item) for item in answer.items()]) for answer in answers]

    def _answer(self, encoded: bytes) -> dict[str, np.ndarray]:
        options, (images, scale, border, size) = self._options, self._prepare(encoded)
        prediction = self._torch.from_numpy(self._session.run(None, {"images": images})[0][0])
        rows = prediction[:, prediction[4:].amax(0) > options.score_threshold].T
        boxes, (scores, classes) = self._ops.box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
        kept = self._ops.batched_nms(boxes, scores, classes, options.iou_threshold)[: options.max_detections]
        found = {
            "detection_boxes": ((boxes[kept].numpy() - border * 2) / scale).clip(0, size * 2).astype(np.float32),
            "detection_scores": scores[kept].numpy(),
            "detection_classes": classes[kept].int().numpy(),
        }
        answer = {"num_detections": np.array([[len(kept)]], np.int32)}
        for name, values in found.items():
            answer[name] = np.zeros((1, options.max_detections or 0, *values.shape[1:]), values.dtype)
            answer[name][0, : len(kept)] = values
        return answer
