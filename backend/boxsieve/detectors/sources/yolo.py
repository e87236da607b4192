"""YOLO heads: one table of centres, sizes and class scores, with or without objectness, either way round."""

from typing import Any, NamedTuple

import numpy as np

from boxsieve.core.class_names import ColumnOfNames
from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.sources import grids
from boxsieve.detectors.sources.head import HEAD_FLAGS, Head, HeadLayout, Outputs
from boxsieve.detectors.sources.onnx_file import original_name

_ANCHORS_PER_CELL = 3  # in YOLOv3 to v7, which have objectness
_BIN_COUNTS = (8, 11, 16, 17)  # of NanoDet, PicoDet, GFL and their kin
_FIRST_CLASS = 5  # after the box and the objectness


class _Reading(NamedTuple):
    objectness: bool
    transposed: bool  # against `yolo_nms`, which takes [N,4+C+E,B], or with objectness [N,B,5+C+E]

    @property
    def layout(self) -> str:
        return "yolo-objectness" if self.objectness else "yolo"

    @property
    def channels_last(self) -> bool:
        return self.objectness != self.transposed

    def extras(self, table: Tensor, classes: int) -> int:
        return table.dims[self.channels_last] - 4 - self.objectness - classes


def parameters(outputs: Outputs, classes: int, objectness: bool) -> dict[str, Any]:
    """Return the keywords of `yolo_nms` that follow from the flags."""
    source = outputs.source
    given = {
        "classes": outputs.chosen_classes(classes),
        "agnostic": source.agnostic,
        "multi_label": source.multi_label,
    }
    return {
        "nc": classes,
        "objectness": objectness,
        **source.nms_parameters("conf_thres", "iou_thres", "max_det"),
        **{keyword: value for keyword, value in given.items() if value},
    }


def _fits(outputs: Outputs) -> bool:
    has_value_per_box = any(len(tensor.dims) == 1 for tensor in outputs.tensors)  # as finished detections have
    return len(outputs.tables) == 1 and not has_value_per_box


def _read(outputs: Outputs) -> Head:
    (table,) = outputs.tables
    outputs.source.allow_only([*HEAD_FLAGS, "extra_channels", "multi_label"], "a YOLO head")
    classes = outputs.stated_classes()
    if classes is None:
        raise outputs.misfit("classes cannot be told from other channels: give --class-names or --num-classes")
    if _has_bins(outputs, table, classes):
        raise outputs.misfit(
            "its rows look like class scores and a distribution for each side of a box, as NanoDet's are: "
            "write their decoding as --head FILE.py"
        )
    others = tuple(tensor for tensor in outputs.tensors if tensor != table)
    reading = _reading(outputs, table, classes, others)
    if (score_format := outputs.source.score_format) not in (None, "probabilities"):
        raise outputs.misfit(f"a YOLO head must return probabilities, so --score-format {score_format} does not apply")
    rows = outputs.samples[table.name] if reading.channels_last else outputs.samples[table.name].transpose(0, 2, 1)
    outputs.check_values(rows[..., :4], rows[..., 4 : 4 + reading.objectness + classes])

    nodes = NodeList("head")
    value = nodes.add("Transpose", table.name, perm=[0, 2, 1]) if reading.transposed else table.name
    value = nodes.cast(value, np.float32)
    if reading.objectness and classes == 1 and not _multiplies_one_class(outputs):
        is_class = np.arange(rows.shape[2]) == _FIRST_CLASS
        value = nodes.add("Add", nodes.add("Mul", value, nodes.floats(~is_class)), nodes.floats(is_class))
    nodes.add("Identity", value, output="prediction")
    keywords, has_extras = parameters(outputs, classes, reading.objectness), reading.extras(table, classes) > 0
    # Only Ultralytics and its copies put the channels first without objectness. Everyone else's rows look alike.
    has_one_recipe = not (reading.objectness or reading.transposed or outputs.file.further_inputs)
    head = Head(nodes, "yolo_nms", ["prediction"], keywords, classes, has_extras=has_extras, others=others)
    return head._replace(preset="yolo" if has_one_recipe else None)


def _has_bins(outputs: Outputs, table: Tensor, classes: int) -> bool:
    """Where a box should be, such a head has probabilities."""
    bins, rest = divmod(table.dims[1] - classes, 4)
    if rest or bins not in _BIN_COUNTS or outputs.source.box_units or outputs.source.keypoint_shape:
        return False
    first = outputs.samples[table.name][..., : min(classes, 4)]
    return bool(first.min() >= 0 and first.max() <= 1)


def _multiplies_one_class(outputs: Outputs) -> bool:
    """YOLOv5 and YOLOX do. YOLOv7 and its copies never train a lone class's score, and take the objectness alone."""
    return bool(outputs.source.has_objectness) or outputs.source.preprocess == "yolox"


def _reading(outputs: Outputs, table: Tensor, classes: int, others: tuple[Tensor, ...]) -> _Reading:
    """Every channel must be accounted for. A transposed head is considered only if no usual one fits."""
    layout, extra_counts = outputs.source.layout, _extra_counts(outputs, others)
    usual, transposed = (
        [
            reading
            for reading in (_Reading(False, is_transposed), _Reading(True, is_transposed))
            if reading.extras(table, classes) in extra_counts and layout in (None, reading.layout)
        ]
        for is_transposed in (False, True)
    )
    # Channels first with one to spare is more often an angle, or a class too few, than objectness.
    fits = usual or [reading for reading in transposed if layout or not reading.objectness]
    if not fits:
        raise outputs.misfit(
            f"{classes} classes and {' or '.join(map(str, sorted(extra_counts)))} extra channels do not fit "
            f"{original_name(table.name)!r}: check --num-classes, and give masks or keypoints as --extra-channels"
            + (", or pass --layout yolo-objectness if the fifth channel is objectness" if transposed else "")
        )
    if len(fits) > 1:
        raise outputs.misfit("both YOLO layouts fit: choose one with --layout")
    if layout is None:
        _ask_if_in_doubt(outputs, table, fits[0], classes)
    return fits[0]


def _extra_counts(outputs: Outputs, others: tuple[Tensor, ...]) -> set[int]:
    if outputs.source.extra_channels is not None:
        return {outputs.source.extra_channels}
    if (keypoints := outputs.file.source.keypoint_shape) is not None:
        if not all(isinstance(size, int) for size in keypoints):
            raise outputs.misfit(f"its metadata's kpt_shape is {keypoints}: give the count as --extra-channels")
        return {int(np.prod(keypoints))}
    # A segmentation head has one coefficient for each mask prototype.
    return {0, *(tensor.dims[0] for tensor in others if len(tensor.dims) == 3)}


def _ask_if_in_doubt(outputs: Outputs, table: Tensor, reading: _Reading, classes: int) -> None:
    canvas, has_objectness = outputs.file.canvas, outputs.file.source.has_objectness
    if reading.objectness and classes == 1 and not has_objectness:
        raise outputs.misfit(
            "its rows could be one class with objectness, or finished detections (box, score, class): "
            "for the first, pass --layout yolo-objectness, and for the second --layout rows"
        )
    if not reading.transposed:
        return
    if table.dims[1] == 6:
        raise outputs.misfit(
            "its rows could be a box and class scores, or finished detections (box, score, class): "
            "for the first, pass --layout yolo, and for the second --layout rows"
        )
    if isinstance(names := outputs.source.class_names, ColumnOfNames) and outputs.source.num_classes is None:
        raise outputs.misfit(
            f"--class-names starts with {names[0]!r}. If that is a heading, the fifth channel is objectness: "
            "remove the heading. If it is a class, pass --layout yolo"
        )
    anchored = [_ANCHORS_PER_CELL * len(grids.cells(canvas.height, canvas.width, each)) for each in grids.STRIDES]
    if has_objectness or table.dims[0] in anchored:
        raise outputs.misfit(
            f"it looks like a head with objectness and {classes - 1} classes: check the classes, "
            "or pass --layout yolo if it has no objectness"
        )


YOLO = HeadLayout(
    "one output [N,4+C+E,B] or [N,B,4+C+E]   C from --class-names or --num-classes, E from --extra-channels",
    _fits,
    _read,
    needs_flag=False,
)
YOLO_OBJECTNESS = YOLO._replace(form="one output [N,B,5+C+E] or [N,5+C+E,B]   the same")
