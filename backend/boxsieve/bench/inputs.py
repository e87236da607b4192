"""The workloads in the form that each operator takes, and the hard inputs made from them."""

import functools
from typing import Any

import numpy as np

from boxsieve.bench import workloads
from boxsieve.bench.scenes import SCENES

Inputs = dict[str, Any]

rpn = functools.lru_cache(12)(workloads.rpn)
roi_head = functools.lru_cache(12)(workloads.roi_head)
dense = functools.lru_cache(12)(workloads.dense)


def _float32(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32)


def _centre_size(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def _class_major(inputs: Inputs) -> Inputs:
    return {"boxes": inputs["boxes"], "scores": _float32(inputs["scores"].transpose(0, 2, 1))}


def dense_class_major(batch: int, seed: int) -> Inputs:
    return _class_major(dense(batch, seed))


def dense_shared_boxes(batch: int, seed: int) -> Inputs:
    return {**dense(batch, seed), "boxes": dense(batch, seed)["boxes"][:, :, None]}


def dense_yolo(batch: int, seed: int) -> Inputs:
    inputs = dense(batch, seed)
    return {
        "prediction": _float32(np.concatenate([_centre_size(inputs["boxes"]), inputs["scores"]], 2).transpose(0, 2, 1))
    }


def crowd(batch: int, seed: int, count: int = 30_000) -> Inputs:
    return _class_major(workloads.crowd(batch, seed, count))


def caffe2_rpn(batch: int, seed: int) -> Inputs:
    inputs = rpn(batch, seed)
    im_info = _float32(np.c_[inputs["im_shape"], np.ones(batch)])
    return {
        "scores": inputs["scores"],
        "bbox_deltas": inputs["bbox_deltas"],
        "im_info": im_info,
        "anchors": inputs["anchors"][0, 0],
    }


def fpn(batch: int, seed: int) -> Inputs:
    """Five levels of an 800x1344 image, 268,569 anchors. Each level enlarges or thins one anchor size of `rpn`."""
    base, rng = rpn(batch, seed), np.random.default_rng(seed)
    logits = np.log(base["scores"] / (1 - base["scores"]))
    inputs: Inputs = {"scores": [], "bbox_deltas": [], "im_shape": base["im_shape"], "anchors": []}
    for level, stride in enumerate((4, 8, 16, 32, 64)):
        ys, xs = np.arange(0, 800, stride), np.arange(0, 1344, stride)
        scores = logits[:, level::5][..., ys // 16, :][..., xs // 16]
        deltas = base["bbox_deltas"].reshape(batch, 15, 4, 50, 84)[:, level::5][..., ys // 16, :][..., xs // 16]
        centres = np.stack(np.meshgrid(xs, ys), -1)[:, :, None]
        inputs["scores"].append(_float32(scores + rng.normal(0, 0.3, scores.shape) - 3))
        inputs["bbox_deltas"].append(_float32(deltas.reshape(batch, 12, len(ys), len(xs))))
        inputs["anchors"].append(_float32(base["anchors"][0, 0, level::5] - 8 + np.tile(centres, 2)).reshape(-1, 4))
    return inputs


def roi_deltas(batch: int, seed: int) -> Inputs:
    rois = np.c_[np.arange(batch).repeat(1000), roi_head(batch, seed)["boxes"][:, :4]]
    deltas = np.random.default_rng(seed).normal(0, 0.5, (batch * 1000, 324))
    return {
        "rois": _float32(rois),
        "deltas": _float32(deltas),
        "im_info": _float32(np.tile([800, 1344, 1], (batch, 1))),
    }


def roi_head_whole_pixels(batch: int, seed: int) -> Inputs:
    """OpenCV's soft-NMS takes only integer boxes."""
    inputs = roi_head(batch, seed)
    boxes = inputs["boxes"].reshape(-1, 2, 2)
    return {**inputs, "boxes": np.stack([np.floor(boxes[:, 0]), np.ceil(boxes[:, 1])], 1).reshape(batch * 1000, -1)}


def labelled(batch: int, seed: int, count: int = 3000) -> Inputs:
    """The best boxes of `dense`, each under its best class, in row order."""
    inputs = dense(batch, seed)
    scores, classes = inputs["scores"].max(2), inputs["scores"].argmax(2)
    pick = np.arange(batch)[:, None], np.sort(np.argsort(-scores, 1)[:, :count], 1)
    return {"boxes": inputs["boxes"][pick], "scores": scores[pick], "classes": _float32(classes[pick])}


def retinanet(batch: int, seed: int) -> Inputs:
    inputs = labelled(batch, seed)
    return {**inputs, "boxes": inputs["boxes"].reshape(batch, -1)}


def tvm_rows(batch: int, seed: int, count: int = 8400) -> Inputs:
    inputs = labelled(batch, seed, count)
    return {"data": np.dstack([inputs["classes"], inputs["scores"], inputs["boxes"]])}


def tvm_valid_rows(batch: int, seed: int) -> Inputs:
    indices = np.tile(np.arange(3000, dtype=np.int32), (batch, 1))
    return {**tvm_rows(batch, seed, 3000), "valid_count": np.full(batch, 3000, np.int32), "indices": indices}


def box_list(batch: int, seed: int, count: int = 3000) -> Inputs:
    inputs = labelled(1, seed, count)
    return {"boxes": inputs["boxes"][0], "scores": inputs["scores"][0]}


def labelled_box_list(batch: int, seed: int) -> Inputs:
    return {**box_list(batch, seed), "idxs": labelled(1, seed)["classes"][0].astype(np.int64)}


def rotated_list(batch: int, seed: int) -> Inputs:
    """3,000 boxes of one size: OpenCV gives a box inside another an IoU of 1, which equal sizes rule out."""
    inputs, rng = workloads.crowd(1, seed, 3000), np.random.default_rng(seed)
    centres = _centre_size(inputs["boxes"][0])[:, :2]
    angles = 90 * np.sin(centres.sum(1) / 150) + rng.normal(0, 5, 3000)
    return {
        "boxes": _float32(np.c_[centres, np.tile([48, 20], (3000, 1)), angles]),
        "scores": inputs["scores"][0, :, 0],
    }


def equal_scores(batch: int, seed: int) -> Inputs:
    inputs = crowd(batch, seed, 10_000)
    return {**inputs, "scores": np.full_like(inputs["scores"], 0.5)}


def equal_boxes(batch: int, seed: int) -> Inputs:
    inputs = crowd(batch, seed, 10_000)
    return {**inputs, "boxes": inputs["boxes"][:, :1].repeat(10_000, 1)}


def no_overlaps(batch: int, seed: int) -> Inputs:
    corners = np.stack(np.meshgrid(np.arange(100), np.arange(100)), -1).reshape(-1, 2) * 20
    return {**crowd(batch, seed, 10_000), "boxes": _float32(np.tile(np.c_[corners, corners + 16], (batch, 1, 1)))}


def scene(name: str, count: int, batch: int, seed: int) -> Inputs:
    rng = np.random.default_rng(seed)
    rows = np.array([SCENES[name](rng, count) for _ in range(batch)])
    centres, half_sizes = rows[..., :2], rows[..., 2:4] / 2
    ranks = rows[:, None, :, 4].argsort().argsort()  # distinct scores, so that no result depends on tie order
    return {
        "boxes": _float32(np.c_[centres - half_sizes, centres + half_sizes]),
        "scores": _float32((ranks + 1) / count),
    }
