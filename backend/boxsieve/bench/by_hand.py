"""Detectors as people write them by hand: OpenCV, ONNX Runtime and torchvision's NMS."""

from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from torchvision import ops

from boxsieve.bench.photo_models import IOU_THRESHOLD, MAX_DETECTIONS, SCORE_THRESHOLD, prepare_in_process, yolox_cells

OutputArrays = dict[str, np.ndarray]


class Yolo:
    def __init__(self, graph: Path) -> None:
        self._session = _session(graph)

    def detect(self, encoded: bytes) -> OutputArrays:
        images, scale, border, size = prepare_in_process(encoded)
        prediction = torch.from_numpy(self._session.run(None, {"images": images})[0][0])
        rows = prediction[:, prediction[4:].amax(0) > SCORE_THRESHOLD].T
        return _detections(rows[:, :4], rows[:, 4:], scale, border, size)


class Yolox:
    def __init__(self, graph: Path, threads: int = 0) -> None:
        self._session = _session(graph, threads)
        (self._input,) = self._session.get_inputs()
        self._cells = torch.from_numpy(yolox_cells(*self._input.shape[2:]))

    def prepare(self, encoded: bytes) -> tuple[np.ndarray, float, tuple[int, int]]:
        """Return the network's input, the scale, and the photo's width and height."""
        photo = np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR))
        canvas, size = np.full((*self._input.shape[2:], 3), 114, np.uint8), (photo.shape[1], photo.shape[0])
        scale = min(canvas.shape[1] / size[0], canvas.shape[0] / size[1])
        width, height = (int(side * scale) for side in size)
        canvas[:height, :width] = cv2.resize(photo, (width, height))
        return np.ascontiguousarray(canvas.transpose(2, 0, 1)[None], np.float32), scale, size

    def run_network(self, images: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input.name: images})[0]

    def detect(self, encoded: bytes) -> OutputArrays:
        images, scale, size = self.prepare(encoded)
        rows = torch.from_numpy(self.run_network(images)[0])
        passing = rows[:, 4] > SCORE_THRESHOLD
        rows, cells = rows[passing], self._cells[passing]
        boxes = torch.cat([rows[:, :2] + cells[:, :2], rows[:, 2:4].exp()], 1) * cells[:, 2:]
        scores = rows[:, 4:5] * rows[:, 5:]
        passing = scores.amax(1) > SCORE_THRESHOLD
        return _detections(boxes[passing], scores[passing], scale, (0, 0), size)


def _session(graph: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not threads:  # as a model, whose instances would otherwise fight over the cores between runs too
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options)


def _detections(
    centred: torch.Tensor, class_scores: torch.Tensor, scale: float, border: tuple[int, int], size: tuple[int, int]
) -> OutputArrays:
    boxes, (scores, classes) = ops.box_convert(centred, "cxcywh", "xyxy"), class_scores.max(1)
    kept = ops.batched_nms(boxes, scores, classes, IOU_THRESHOLD)[:MAX_DETECTIONS]
    found = {
        "detection_boxes": ((boxes[kept].numpy() - border * 2) / scale).clip(0, size * 2).astype(np.float32),
        "detection_scores": scores[kept].numpy(),
        "detection_classes": classes[kept].int().numpy(),
    }
    answer = {"num_detections": np.array([[len(kept)]], np.int32)}
    for name, values in found.items():
        answer[name] = np.zeros((1, MAX_DETECTIONS, *values.shape[1:]), values.dtype)
        answer[name][0, : len(kept)] = values
    return answer
