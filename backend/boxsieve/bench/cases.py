"""What is measured: an operator, its input and parameters, and the peer that must give the same answer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from boxsieve.bench import answers, inputs, peers
from boxsieve.bench.answers import Reader, per_image


class Peer(NamedTuple):
    name: str
    run: Callable[..., Any]
    read: Reader

    @property
    def takes_tensors(self) -> bool:
        return self.name in ("torchvision", "EfficientNMS")


class Case(NamedTuple):
    name: str
    operator: str
    make_inputs: Callable[[int, int], inputs.Inputs]
    parameters: dict[str, Any]
    read: Reader
    peer: Peer


def _vision(run: Callable[..., Any], read: Reader, **settings: Any) -> Peer:
    return Peer("torchvision", partial(run, **settings), read)


def _onnx(name: str, make_inputs: Callable[..., inputs.Inputs], per_class: int, threshold: float) -> Case:
    parameters = {"max_output_boxes_per_class": per_class, "iou_threshold": 0.5, "score_threshold": threshold}
    run = partial(peers.onnx_runtime, per_class=per_class, threshold=threshold)
    peer = Peer("ONNX Runtime", run, answers.selected_indices)
    return Case(name, "onnx_nms", make_inputs, parameters, answers.selected_indices, peer)


def _scene(name: str, times: int = 1) -> Case:
    count = 10_000 * times
    return _onnx(name if times == 1 else f"{name} x {times}", partial(inputs.scene, name, count), count, 0.0)


def _efficient(threshold: float) -> Case:
    parameters = {"score_threshold": threshold, "max_output_boxes": 300}
    peer = _vision(peers.all_classes, per_image(2), threshold=threshold, limit=300)
    return Case(f"dense {threshold}", "efficient_nms", inputs.dense, parameters, answers.detections, peer)


def _nms(name: str, operator: str, make_inputs: Callable[..., inputs.Inputs]) -> Case:
    return Case(
        name, operator, make_inputs, {"iou_threshold": 0.5}, answers.kept_indices, _vision(peers.nms, per_image(1))
    )


_RPN = {"before": 6000, "after": 1000, "iou": 0.7}
_BOX_HEAD = {"score_thresh": 0.05, "nms": 0.5, "detections_per_im": 100, "legacy_plus_one": False}
_UNORDERED = per_image(2, ordered=False)
_DENSE_ONNX = _onnx("dense 0.001", inputs.dense_class_major, 100, 0.001)
EVERY_CANDIDATE = _efficient(0.001)  # a workload on a GPU, where ONNX Runtime is no peer

WORKLOADS = (
    Case(
        "rpn",
        "generate_proposals",
        inputs.rpn,
        {"pre_nms_top_n": 6000, "post_nms_top_n": 1000, "nms_thresh": 0.7},
        answers.proposals,
        _vision(peers.proposals, per_image(1), **_RPN),
    ),
    Case(
        "roi_head",
        "box_with_nms_limit",
        inputs.roi_head,
        _BOX_HEAD,
        answers.box_head,
        _vision(peers.box_head, _UNORDERED),
    ),
    _DENSE_ONNX,
    _efficient(0.25),
    Case("dense 0.25", "yolo_nms", inputs.dense_yolo, {}, answers.detections, _vision(peers.yolo, per_image(2))),
    _onnx("crowd", inputs.crowd, 30_000, 0.0),
)

HARD = (
    _onnx("equal scores", inputs.equal_scores, 10_000, 0.0),
    _onnx("equal boxes", inputs.equal_boxes, 10_000, 0.0),
    _onnx("no overlaps", inputs.no_overlaps, 10_000, 0.0),
    _scene("two clusters"),
    _scene("mixed sizes"),
    Case(
        "soft, Gaussian",
        "box_with_nms_limit",
        inputs.roi_head_whole_pixels,
        {**_BOX_HEAD, "soft_nms_enabled": True, "soft_nms_method": "gaussian"},
        answers.box_head,
        Peer("OpenCV", peers.opencv_soft, _UNORDERED),
    ),
    Case(
        "rotated",
        "nms_rotated",
        inputs.rotated_list,
        {"iou_threshold": 0.5, "unit": "degrees", "clockwise": True},
        answers.kept_indices,
        Peer("OpenCV", peers.opencv_rotated, per_image(1)),
    ),
    Case(
        "FPN levels",
        "generate_fpn_proposals",
        inputs.fpn,
        {},
        answers.proposals,
        _vision(peers.fpn_proposals, per_image(1)),
    ),
)

OTHER_OPERATORS = (
    EVERY_CANDIDATE,
    _onnx("dense 0.25", inputs.dense_class_major, 100, 0.25),
    _DENSE_ONNX._replace(operator="tvm_all_class_nms", read=answers.all_class_indices),
    Case(
        "dense 0.05",
        "combined_nms",
        inputs.dense_shared_boxes,
        {"max_output_size_per_class": 100, "max_total_size": 100, "score_threshold": 0.05, "clip_boxes": False},
        answers.combined,
        _vision(peers.all_classes, answers.classes_and_boxes, threshold=0.05, limit=100),
    ),
    Case(
        "rpn",
        "caffe2_generate_proposals",
        inputs.caffe2_rpn,
        {"post_nms_topN": 1000, "min_size": 1.0, "legacy_plus_one": False},
        answers.caffe2_proposals,
        _vision(peers.grid_proposals, per_image(1), **_RPN),
    ),
    Case(
        "81,000 boxes",
        "bbox_transform",
        inputs.roi_deltas,
        {"weights": (10.0, 10.0, 5.0, 5.0), "legacy_plus_one": False},
        answers.decoded_boxes,
        _vision(peers.decode_boxes, per_image(1)),
    ),
    Case(
        "3,000 boxes",
        "retinanet_nms",
        inputs.retinanet,
        {"nms_thresh": 0.5, "detections_per_im": 100},
        answers.retinanet,
        _vision(peers.retinanet, per_image(1)),
    ),
    Case(
        "8,400 rows",
        "get_valid_counts",
        inputs.tvm_rows,
        {"score_threshold": 0.01},
        answers.valid_rows,
        _vision(peers.valid_rows, per_image(1)),
    ),
    Case(
        "3,000 boxes",
        "tvm_nms",
        inputs.tvm_valid_rows,
        {},
        answers.tvm_indices,
        _vision(peers.rows_by_id, per_image(1)),
    ),
    _nms("3,000 boxes", "batched_nms", inputs.labelled_box_list),
    _nms("3,000 boxes", "nms", inputs.box_list),
    _nms("100 boxes", "nms", partial(inputs.box_list, count=100)),
)

# Ten times the boxes, for time and memory against the row above.
SCALING = (
    _onnx("crowd", inputs.crowd, 30_000, 0.0),
    _onnx("crowd x 10", partial(inputs.crowd, count=300_000), 300_000, 0.0),
    *(_scene(name, times) for name in ("two clusters", "mixed sizes") for times in (1, 10)),
)

GROUPS = {"workloads": WORKLOADS, "hard": HARD, "operators": OTHER_OPERATORS, "scaling": SCALING}
