"""The tensors of each served operator. Configs, load-time checks and warm-up all follow from this table.

Shapes leave out the batch axis. A letter is a size that each request chooses: see `core/operand.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from boxsieve.steps.model_config import TensorConfig

FP32, FP16, INT32 = "TYPE_FP32", "TYPE_FP16", "TYPE_INT32"
Keywords = Mapping[str, Any]  # all of an operator's keywords, defaults included


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int | str, ...]
    data_type: str = FP32
    optional: bool = False

    @property
    def dims(self) -> list[int]:
        return [-1 if isinstance(size, str) else size for size in self.shape]

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Letters that `sizes` leaves out are 2."""
        return tuple(sizes.get(axis, 2) if isinstance(axis, str) else axis for axis in self.shape)

    @property
    def is_bulk(self) -> bool:
        """Whether it grows with the number of boxes, so that it matters which memory it comes in."""
        return -1 in self.dims


class Served(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: Callable[[Keywords], tuple[TensorSpec, ...]]
    limit: str | None  # the keyword that bounds the output rows, and must be positive
    # Input sizes that suit the keywords, for the warm-up.
    sample: Callable[[Keywords], Mapping[str, int]] = lambda _: {}
    constants: Mapping[str, Any] = {}  # array arguments that a config may hold, and their types


_Boxes = tuple[tuple[float, ...], ...]
_TO_PHOTO = (TensorSpec("output_transform", (4,), optional=True), TensorSpec("output_size", (2,), optional=True))
_RPN = (TensorSpec("scores", ("A", "H", "W")), TensorSpec("bbox_deltas", ("DA", "H", "W")))


def _detections(rows: int | str, rotated: bool = False) -> tuple[TensorSpec, ...]:
    return (
        TensorSpec("num_detections", (1,), INT32),
        TensorSpec("detection_boxes", (rows, 5 if rotated else 4)),
        TensorSpec("detection_scores", (rows,)),
        TensorSpec("detection_classes", (rows,), INT32),
        TensorSpec("detection_indices", (rows,), INT32),
    )


def _proposals(rows: int, width: int | str = 4) -> tuple[TensorSpec, ...]:
    return (
        TensorSpec("rpn_rois", (rows, width)),
        TensorSpec("rpn_roi_probs", (rows, 1)),
        TensorSpec("rpn_rois_num", (1,), INT32),
    )


def _classes(threshold: float | tuple[float, ...], at_least: int = 2) -> int:
    return len(threshold) if isinstance(threshold, tuple | list) else max(at_least, 2)


def _rpn_sample(anchors: _Boxes | None, may_be_rotated: bool = False) -> dict[str, int]:
    count, width = len(anchors or [0]), 5 if may_be_rotated and anchors and len(anchors[0]) == 5 else 4
    return {"A": count, "D": width, "DA": count * width}


def _roi_head_sample(keywords: Keywords) -> dict[str, int]:
    classes = _classes(keywords["score_thresh"])
    boxes = 1 if keywords["cls_agnostic_bbox_reg"] else classes - (not keywords["input_boxes_include_bg_cls"])
    return {"C": classes, "KD": boxes * (5 if keywords["rotated"] else 4)}


def _yolo_sample(keywords: Keywords) -> dict[str, int]:
    classes = keywords["nc"] or _classes(keywords["conf_thres"], max(keywords["classes"] or [0]) + 1)
    channels = 4 + classes + keywords["rotated"]
    return {"X": 2, "Y": channels + 1} if keywords["objectness"] else {"X": channels, "Y": 2}


def _tvm_sample(keywords: Keywords) -> dict[str, int]:
    return {"E": max(keywords.get("coord_start", 0) + 3, keywords["score_index"], keywords["id_index"]) + 1}


SERVED = {
    "generate_proposals": Served(
        (
            *_RPN,
            TensorSpec("im_shape", (2,)),
            TensorSpec("anchors", ("H", "W", "A", 4), optional=True),
            TensorSpec("variances", ("H", "W", "A", 4), optional=True),
        ),
        lambda keywords: _proposals(keywords["post_nms_top_n"]),
        "post_nms_top_n",
        lambda keywords: _rpn_sample(keywords.get("anchors")),
        {"anchors": _Boxes, "variances": tuple[float, float, float, float]},
    ),
    "generate_fpn_proposals": Served(
        (*_RPN, TensorSpec("im_shape", (2,))),  # see `inputs_of` for the levels
        lambda keywords: _proposals(keywords["post_nms_top_n"]),
        "post_nms_top_n",
        lambda keywords: {
            f"{letter}_{level}": size
            for level, anchors in enumerate(keywords["anchors"])
            for letter, size in _rpn_sample(anchors).items()
        },
        {"anchors": tuple[_Boxes, ...]},
    ),
    "caffe2_generate_proposals": Served(
        (*_RPN, TensorSpec("im_info", (3,)), TensorSpec("anchors", ("A", "D"), optional=True)),
        lambda keywords: _proposals(keywords["post_nms_topN"], "D"),
        "post_nms_topN",
        lambda keywords: _rpn_sample(keywords.get("anchors"), may_be_rotated=True),
        {"anchors": _Boxes},
    ),
    "bbox_transform": Served(
        (TensorSpec("rois", ("R", "D")), TensorSpec("deltas", ("R", "KD")), TensorSpec("im_info", (3,))),
        lambda _: (TensorSpec("box_out", ("R", "KD")),),
        None,
        lambda keywords: dict.fromkeys(("D", "KD"), 5 if keywords["rotated"] else 4),
    ),
    "box_with_nms_limit": Served(
        (
            TensorSpec("scores", ("R", "C")),
            TensorSpec("boxes", ("R", "KD")),
            TensorSpec("num_rois", (1,), INT32, True),
            *_TO_PHOTO,
        ),
        lambda keywords: _detections(keywords["detections_per_im"], keywords["rotated"]),
        "detections_per_im",
        _roi_head_sample,
    ),
    "efficient_nms": Served(
        (
            TensorSpec("boxes", ("R", 4)),
            TensorSpec("scores", ("R", "C")),
            TensorSpec("anchors", ("R", 4), FP32, True),
            *_TO_PHOTO,
        ),
        lambda keywords: _detections(keywords["max_output_boxes"]),
        "max_output_boxes",
        lambda keywords: {"C": _classes(keywords["score_threshold"], keywords["background_class"] + 1)},
    ),
    "yolo_nms": Served(
        (TensorSpec("prediction", ("X", "Y")), *_TO_PHOTO),
        lambda keywords: (
            *_detections(keywords["max_det"], keywords["rotated"]),
            TensorSpec("detection_extras", (keywords["max_det"], "E")),
        ),
        "max_det",
        _yolo_sample,
    ),
    "retinanet_nms": Served(
        (TensorSpec("scores", ("R",)), TensorSpec("boxes", ("DR",)), TensorSpec("classes", ("R",)), *_TO_PHOTO),
        lambda keywords: _detections(keywords["detections_per_im"], keywords["rotated"]),
        "detections_per_im",
        lambda keywords: {"DR": 12 if keywords["rotated"] else 8},
    ),
    "get_valid_counts": Served(
        (TensorSpec("data", ("R", "E")),),
        lambda _: (
            TensorSpec("valid_count", (1,), INT32),
            TensorSpec("out_tensor", ("R", "E")),
            TensorSpec("out_indices", ("R",), INT32),
        ),
        None,
        _tvm_sample,
    ),
    "tvm_nms": Served(
        (
            TensorSpec("data", ("R", "E")),
            TensorSpec("valid_count", (1,), INT32),
            TensorSpec("indices", ("R",), INT32),
            *_TO_PHOTO,
        ),
        lambda keywords: _detections(keywords["max_output_size"]),
        "max_output_size",
        _tvm_sample,
    ),
    "tvm_all_class_nms": Served(
        (TensorSpec("boxes", ("R", 4)), TensorSpec("scores", ("C", "R")), *_TO_PHOTO),
        lambda _: _detections("M"),
        "max_output_boxes_per_class",
    ),
    "onnx_nms": Served(
        (TensorSpec("boxes", ("R", 4)), TensorSpec("scores", ("C", "R")), *_TO_PHOTO),
        lambda _: _detections("M"),
        "max_output_boxes_per_class",
    ),
    "combined_nms": Served(
        (TensorSpec("boxes", ("R", "C", 4)), TensorSpec("scores", ("R", "C")), *_TO_PHOTO),
        lambda keywords: _detections("M" if keywords["pad_per_class"] else keywords["max_total_size"]),
        "max_total_size",
    ),
}


def inputs_of(operator: str, keywords: Keywords) -> tuple[TensorSpec, ...]:
    """Return a model's inputs. Those of a feature pyramid are numbered from 0, one for each level's anchors."""
    inputs = SERVED[operator].inputs
    if operator != "generate_fpn_proposals":
        return inputs
    per_level = [
        TensorSpec(f"{tensor.name}_{level}", tuple(f"{letter}_{level}" for letter in tensor.shape))
        for level in range(len(keywords["anchors"]))
        for tensor in _RPN
    ]
    return (*per_level, *inputs[len(_RPN) :])


_TIES = [("DA", "A", "D"), ("KD", "C", "D"), ("DR", "R")]  # a product, and the sizes that it follows from


class SmallRequest(NamedTuple):
    """One within the sizes that a config fixes, with which a load finds out whether any could be served."""

    shapes: dict[str, tuple[int, ...]]  # of one image
    is_exact: bool  # the config admits no other shapes
    is_telling: bool  # if these shapes do not fit, none do. Not so where only some of the tied sizes are fixed


def small_request(
    tensors: Sequence[TensorSpec], declared: Mapping[str, TensorConfig], sample: Mapping[str, int]
) -> SmallRequest:
    """`sample` has the sizes for axes that the config leaves free."""
    if not any(-1 in declared[tensor.name].dims for tensor in tensors):
        return SmallRequest({tensor.name: (1, *declared[tensor.name].dims) for tensor in tensors}, True, True)
    # An input in another of the operator's forms, such as boxes for each class, is tried in the usual one.
    given = {
        tensor.name: dims if len(dims := declared[tensor.name].dims) == len(tensor.shape) else (-1,) * len(tensor.shape)
        for tensor in tensors
    }
    axes = [pair for tensor in tensors for pair in zip(tensor.shape, given[tensor.name], strict=True)]
    fixed = {axis: size for axis, size in axes if isinstance(axis, str) and size != -1}
    shapes = {}
    for tensor in tensors:
        pairs = zip(given[tensor.name], tensor.sized({**sample, **fixed}), strict=True)
        shapes[tensor.name] = (1, *(other if size == -1 else size for size, other in pairs))
    letters = {axis: axis.partition("_")[0] for axis, _ in axes if isinstance(axis, str)}  # without a pyramid's level
    tied = {axis for tie in _TIES if tie[0] in letters.values() for axis in letters if letters[axis] in tie}
    return SmallRequest(shapes, False, tied <= fixed.keys() or tied.isdisjoint(fixed))
