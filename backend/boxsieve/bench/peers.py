"""Each job as the users of torchvision, ONNX Runtime or OpenCV write it. The last two take NumPy arrays."""

import functools
import math
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder

from boxsieve.core.engine import Array

PerImage = list[tuple[Array, ...]]

_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0))


def _best_decoded(scores: Array, deltas: Array, anchors: Array, top_k: int) -> tuple[Array, Array]:
    """Top-k on the maps as they lie, so that only the chosen deltas are gathered and decoded."""
    per_cell, height, width = scores.shape
    best, flat = scores.reshape(-1).topk(min(top_k, scores.numel()))
    anchor, cell = flat // (height * width), flat % (height * width)
    chosen = deltas.reshape(per_cell, 4, -1)[anchor, :, cell]
    return best, _CODER.decode_single(chosen, anchors.reshape(-1, per_cell, 4)[cell, anchor])


def proposals(
    scores: Array,
    bbox_deltas: Array,
    im_shape: Array,
    anchors: Array,
    *,
    before: int,
    after: int,
    iou: float,
    **_: Array,
) -> PerImage:
    results: PerImage = []
    for image, size in enumerate(im_shape.tolist()):
        best, boxes = _best_decoded(scores[image], bbox_deltas[image], anchors, before)
        boxes = ops.clip_boxes_to_image(boxes, size)
        large = ops.remove_small_boxes(boxes, 1.0)
        boxes, best = boxes[large], best[large]
        keep = ops.nms(boxes, best, iou)[:after]
        results.append((boxes[keep], best[keep]))
    return results


def grid_proposals(scores: Array, bbox_deltas: Array, im_info: Array, anchors: Array, **settings: Any) -> PerImage:
    ys, xs = (torch.arange(size, device=scores.device) * 16 for size in scores.shape[2:])
    shifts = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).repeat(1, 1, 2)
    return proposals(scores, bbox_deltas, im_info[:, :2], shifts[:, :, None] + anchors, **settings)


def fpn_proposals(scores: list[Array], bbox_deltas: list[Array], im_shape: Array, anchors: list[Array]) -> PerImage:
    results: PerImage = []
    for image, size in enumerate(im_shape.tolist()):
        parts = [
            _best_decoded(s[image], d[image], a, 1000) for s, d, a in zip(scores, bbox_deltas, anchors, strict=True)
        ]
        levels = torch.cat([torch.full_like(best, level) for level, (best, _) in enumerate(parts)])
        best, boxes = (torch.cat(each) for each in zip(*parts, strict=True))
        boxes = ops.clip_boxes_to_image(boxes, size)
        large = ops.remove_small_boxes(boxes, 1e-3)
        boxes, best = boxes[large], best[large]
        keep = ops.batched_nms(boxes, best, levels[large], 0.7)[:1000]
        results.append((boxes[keep], best[keep].sigmoid()))
    return results


def box_head(scores: Array, boxes: Array, batch_splits: Array) -> PerImage:
    results: PerImage = []
    splits = batch_splits.int().tolist()
    for image_scores, image_boxes in zip(scores.split(splits), boxes.split(splits), strict=True):
        rows, classes = (image_scores[:, 1:] > 0.05).nonzero(as_tuple=True)
        classes = classes + 1
        chosen, best = image_boxes.view(len(image_boxes), -1, 4)[rows, classes], image_scores[rows, classes]
        keep = ops.batched_nms(chosen, best, classes, 0.5)[:100]
        results.append((classes[keep], rows[keep], chosen[keep], best[keep]))
    return results


def all_classes(boxes: Array, scores: Array, *, threshold: float, limit: int) -> PerImage:
    results: PerImage = []
    for image_boxes, image_scores in zip(boxes, scores, strict=True):
        likely = (image_scores.amax(1) >= threshold).nonzero()[:, 0]  # much cheaper than `nonzero` on every pair
        rows, classes = (image_scores[likely] >= threshold).nonzero(as_tuple=True)
        rows = likely[rows]
        chosen, best = image_boxes.view(-1, 4)[rows], image_scores[rows, classes]
        keep = ops.batched_nms(chosen, best, classes, 0.5)[:limit]
        results.append((classes[keep], rows[keep], chosen[keep], best[keep]))
    return results


def yolo(prediction: Array) -> PerImage:
    results: PerImage = []
    for image, passes in zip(prediction, prediction[:, 4:].amax(1) > 0.25, strict=True):
        rows = passes.nonzero()[:, 0]
        chosen = image[:, rows].T
        boxes, (best, classes) = ops.box_convert(chosen[:, :4], "cxcywh", "xyxy"), chosen[:, 4:].max(1)
        keep = ops.batched_nms(boxes, best, classes, 0.45)[:300]
        results.append((classes[keep], rows[keep], boxes[keep], best[keep]))
    return results


def retinanet(scores: Array, boxes: Array, classes: Array) -> PerImage:
    results: PerImage = []
    for image_scores, image_boxes, labels in zip(scores, boxes.view(len(boxes), -1, 4), classes, strict=True):
        keep = ops.batched_nms(image_boxes + boxes.new_tensor([0, 0, 1, 1]), image_scores, labels, 0.5)[:100]
        results.append((image_boxes[keep], image_scores[keep], labels[keep]))
    return results


def valid_rows(data: Array) -> PerImage:
    results: PerImage = []
    for image in data:
        rows = ((image[:, 1] > 0.01) & (image[:, 0] >= 0)).nonzero()[:, 0]
        packed = torch.full_like(image, -1)
        packed[: len(rows)] = image[rows]
        results.append((rows, packed))
    return results


def rows_by_id(data: Array, valid_count: Array, indices: Array) -> PerImage:
    images = (image[:count] for image, count in zip(data, valid_count.tolist(), strict=True))
    keeps = (ops.batched_nms(image[:, 2:], image[:, 1], image[:, 0], 0.5) for image in images)
    return [(indices[image, keep],) for image, keep in enumerate(keeps)]


def decode_boxes(rois: Array, deltas: Array, im_info: Array) -> PerImage:
    boxes = BoxCoder((10.0, 10.0, 5.0, 5.0), math.log(1000 / 16)).decode_single(deltas, rois[:, 1:])
    sizes = im_info[:, :2].tolist()
    return [
        (ops.clip_boxes_to_image(each, size).view(-1, 4),)
        for each, size in zip(boxes.chunk(len(sizes)), sizes, strict=True)
    ]


def nms(boxes: Array, scores: Array, idxs: Array = None) -> PerImage:
    return [(ops.nms(boxes, scores, 0.5) if idxs is None else ops.batched_nms(boxes, scores, idxs, 0.5),)]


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
