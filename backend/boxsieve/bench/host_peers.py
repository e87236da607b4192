"""ONNX Runtime and OpenCV, which take NumPy arrays and run on one CPU thread."""

import functools
from typing import Any

import cv2
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


@functools.cache
def _session(per_class: int, threshold: float) -> Any:
    constants: dict[str, np.ndarray] = {
        "limit": np.array([per_class], np.int64),
        "iou": np.array([0.5], np.float32),
        "score": np.array([threshold], np.float32),
    }
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", ["boxes", "scores", *constants], ["selected"])],
        "nms",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("boxes", "scores")],
        [helper.make_tensor_value_info("selected", TensorProto.INT64, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def onnx_runtime(boxes: np.ndarray, scores: np.ndarray, *, per_class: int, threshold: float) -> np.ndarray:
    return _session(per_class, threshold).run(None, {"boxes": boxes, "scores": scores})[0]


def opencv_rotated(boxes: np.ndarray, scores: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    rectangles = [((x, y), (w, h), angle) for x, y, w, h, angle in boxes.tolist()]
    return [(np.asarray(cv2.dnn.NMSBoxesRotated(rectangles, scores.tolist(), 0.0, 0.5)),)]


def opencv_soft(scores: np.ndarray, boxes: np.ndarray, batch_splits: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    results: list[tuple[np.ndarray, ...]] = []
    ends = np.cumsum(batch_splits[:-1]).astype(int)
    for image_scores, image_boxes in zip(np.split(scores, ends), np.split(boxes, ends), strict=True):
        passes, picks = image_scores > 0.05, []
        for class_ in np.flatnonzero(passes[:, 1:].any(0)) + 1:
            rows = np.flatnonzero(passes[:, class_])
            rectangles: Any = image_boxes[rows, 4 * class_ : 4 * class_ + 4].astype(np.int32)
            rectangles[:, 2:] -= rectangles[:, :2]
            decayed, kept = cv2.dnn.softNMSBoxes(rectangles, image_scores[rows, class_].tolist(), 0.001, 0.5, 100, 0.5)
            picks.append((np.full(len(kept), class_), rows[np.asarray(kept)], np.asarray(decayed)))
        classes, rows, best = map(np.concatenate, zip(*picks, strict=True))
        keep = np.argsort(-best, kind="stable")[:100]
        results.append((classes[keep], rows[keep], best[keep]))
    return results
