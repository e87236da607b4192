"""Seeded requests for the models of `model_repository/`, with the answers that the library gives."""

from typing import NamedTuple

import numpy as np

from boxsieve import padded
from boxsieve.configs.stock_models import STOCK_PARAMETERS

# The keyword that the request parameters `score_threshold` and `iou_threshold` stand for in each operator.
KEYWORDS = {
    "generate_proposals": (None, "nms_thresh"),
    "generate_fpn_proposals": ("score_thresh", "nms_thresh"),
    "caffe2_generate_proposals": (None, "nms_thresh"),
    "bbox_transform": (None, None),
    "box_with_nms_limit": ("score_thresh", "nms"),
    "efficient_nms": ("score_threshold", "iou_threshold"),
    "yolo_nms": ("conf_thres", "iou_thres"),
    "retinanet_nms": (None, "nms_thresh"),
    "get_valid_counts": ("score_threshold", None),
    "tvm_nms": (None, "iou_threshold"),
    "tvm_all_class_nms": ("score_threshold", "iou_threshold"),
    "onnx_nms": ("score_threshold", "iou_threshold"),
    "combined_nms": ("score_threshold", "iou_threshold"),
}
MODELS = list(KEYWORDS)


class Request(NamedTuple):
    model: str
    tensors: dict[str, np.ndarray]
    parameters: dict[str, float | str]


def random_request(model, rng, images=None):
    parameters = {
        name: float(rng.uniform(0.1, 0.7))
        for name, keyword in zip(("score_threshold", "iou_threshold"), KEYWORDS[model], strict=True)
        if keyword and rng.random() < 0.5
    }
    tensors = _random_tensors(model, rng, images or int(rng.integers(1, 4)))
    types = {name: np.int32 if array.dtype.kind == "i" else np.float32 for name, array in tensors.items()}
    return Request(model, {name: array.astype(types[name], order="C") for name, array in tensors.items()}, parameters)


def expected_answer(request):
    model, arguments = request.model, request.tensors | STOCK_PARAMETERS.get(request.model, {})
    for name, keyword in zip(("score_threshold", "iou_threshold"), KEYWORDS[model], strict=True):
        if name in request.parameters:
            arguments[keyword] = request.parameters[name]
    if model == "generate_fpn_proposals":
        arguments["anchors"] = [np.array(level, np.float32) for level in arguments["anchors"]]
        for name in ("scores", "bbox_deltas"):
            arguments[name] = [arguments.pop(f"{name}_{level}") for level in range(5)]
    outputs = getattr(padded, model)(**arguments)._asdict()
    outputs.pop("roi_batch_splits", None)
    return {name: array[:, None] if array.ndim == 1 else array for name, array in outputs.items()}


def malformed_request(model, rng):
    """Return a request that must be refused, and the words of which its error must hold one."""
    request = random_request(model, rng)
    tensors, kind = dict(request.tensors), rng.integers(3)
    name = next(iter(tensors))
    if kind == 0:
        parameter = str(rng.choice(["score_threshold", "iou_threshold", "max_detections"]))
        return request._replace(parameters={parameter: str(rng.choice(["high", "nan", "-inf", ""]))}), [parameter]
    if kind == 1:
        tensors[name] = tensors[name][..., None]
        return request._replace(tensors=tensors), [name]
    if model in ("yolo_nms", "get_valid_counts"):  # one tensor, so too few channels
        tensors[name] = tensors[name][:, :1, :1]
    else:
        tensors[name] = np.concatenate([tensors[name]] * 2, axis=-1 if model == "tvm_all_class_nms" else 1)
    return request._replace(tensors=tensors), list(tensors)


def _random_tensors(model, rng, images):
    rows, classes, height, width = rng.integers([20, 2, 3, 3], [200, 8, 12, 12])

    def boxes(*shape):
        corner = rng.uniform(0, 100, (*shape, 2))
        return np.concatenate([corner, corner + rng.uniform(20, 60, (*shape, 2))], -1)

    def scores(*shape):
        return rng.random((images, *shape))

    def deltas(*shape):
        return rng.normal(0, 0.2, (images, *shape))

    im_shape = rng.uniform(150, 200, (images, 2))
    im_info = np.c_[im_shape, np.ones(images)]
    rpn = {"scores": scores(3, height, width), "bbox_deltas": deltas(12, height, width)}
    labels = rng.integers(0, classes, (images, rows)).astype(float)
    rows_of_tvm = np.concatenate([labels[..., None], scores(rows, 1), boxes(images, rows)], -1)
    counts = rng.integers(rows // 2, rows + 1, (images, 1))
    match model:
        case "generate_proposals":
            anchors = boxes(images, height, width, 3)
            return rpn | {"im_shape": im_shape, "anchors": anchors, "variances": scores(height, width, 3, 4)}
        case "generate_fpn_proposals":
            return {
                name: make(channels, 1 + (height >> level), 1 + (width >> level))
                for level in range(5)
                for name, make, channels in ((f"scores_{level}", scores, 3), (f"bbox_deltas_{level}", deltas, 12))
            } | {"im_shape": im_shape}
        case "caffe2_generate_proposals":
            return rpn | {"im_info": im_info, "anchors": boxes(images, 3)}
        case "bbox_transform":
            return {"rois": boxes(images, rows), "deltas": deltas(rows, 4 * classes), "im_info": im_info}
        case "box_with_nms_limit":
            per_class = boxes(images, rows, classes).reshape(images, rows, -1)
            return {"scores": scores(rows, classes), "boxes": per_class, "num_rois": counts}
        case "efficient_nms":
            return {"boxes": boxes(images, rows), "scores": scores(rows, classes)}
        case "yolo_nms":
            return {"prediction": np.concatenate([boxes(images, rows), scores(rows, classes)], -1).swapaxes(1, 2)}
        case "retinanet_nms":
            return {"scores": scores(rows), "boxes": boxes(images, rows).reshape(images, -1), "classes": labels}
        case "get_valid_counts":
            return {"data": rows_of_tvm}
        case "tvm_nms":
            return {"data": rows_of_tvm, "valid_count": counts, "indices": np.tile(np.arange(rows), (images, 1))}
        case "tvm_all_class_nms" | "onnx_nms":
            return {"boxes": boxes(images, rows), "scores": scores(classes, rows)}
        case "combined_nms":
            return {"boxes": boxes(images, rows, rng.choice([1, classes])), "scores": scores(rows, classes)}
    raise ValueError(model)


def separate_boxes(scores):
    """Return the inputs of `efficient_nms` for one image with disjoint boxes of one class."""
    left = 20 * np.arange(len(scores), dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], -1)
    return {"boxes": boxes[None], "scores": np.array(scores, np.float32).reshape(1, -1, 1)}
