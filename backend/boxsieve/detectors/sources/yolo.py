"""YOLO heads: one table of centres, sizes and class scores, with or without objectness."""

from typing import Any

import numpy as np

from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.sources.head import HEAD_OPTIONS, Head, Layout, Outputs
from boxsieve.detectors.sources.onnx_file import original_name


def _tables(outputs: Outputs) -> list[Tensor]:
    return [tensor for tensor in outputs.tensors if len(tensor.dims) == 2]


def _fits(outputs: Outputs) -> bool:
    has_value_per_box = any(len(tensor.dims) == 1 for tensor in outputs.tensors)  # as finished detections have
    return len(_tables(outputs)) == 1 and not has_value_per_box


def _read(outputs: Outputs) -> Head:
    (output,) = _tables(outputs)
    outputs.options.allow_only([*HEAD_OPTIONS, "extra_channels"], "a YOLO head")
    classes = outputs.stated_classes()
    if classes is None:
        raise outputs.misfit("classes cannot be told from other channels: give --class-names or --num-classes")
    others = tuple(tensor for tensor in outputs.tensors if tensor != output)
    objectness, extras = _layout(outputs, output, classes, others)
    if outputs.options.score_format == "logits":
        raise outputs.misfit("a YOLO head must return probabilities, so --score-format logits does not apply")
    rows = outputs.samples[output.name] if objectness else outputs.samples[output.name].transpose(0, 2, 1)
    outputs.check_values(rows[..., :4], rows[..., 4 : 4 + objectness + classes])

    nodes = NodeList("head")
    nodes.cast(output.name, np.float32, output="prediction")
    parameters: dict[str, Any] = {"nc": classes, "objectness": objectness}
    parameters |= outputs.options.nms_parameters("conf_thres", "iou_thres", "max_det")
    return Head(nodes, "yolo_nms", ["prediction"], parameters, classes, has_extras=extras > 0, others=others)


def _layout(outputs: Outputs, output: Tensor, classes: int, others: tuple[Tensor, ...]) -> tuple[bool, int]:
    """Return whether there is objectness, and the number of extra channels. Every channel must be accounted for."""
    hints, layout = outputs.file.hints, outputs.options.layout
    if outputs.options.extra_channels is not None:
        extra_counts = {outputs.options.extra_channels}
    elif (keypoints := hints.keypoint_shape) is not None:
        if not all(isinstance(size, int) for size in keypoints):
            raise outputs.misfit(f"its metadata's kpt_shape is {keypoints}: give the count as --extra-channels")
        extra_counts = {int(np.prod(keypoints))}
    else:  # a segmentation head has one coefficient for each mask prototype
        extra_counts = {0, *(tensor.dims[0] for tensor in others if len(tensor.dims) == 3)}
    extras_by_layout = {"yolo": output.dims[0] - 4 - classes, "yolo-objectness": output.dims[1] - 5 - classes}
    fits = [each for each, extras in extras_by_layout.items() if extras in extra_counts and layout in (None, each)]
    if not fits:
        raise outputs.misfit(
            f"{classes} classes and {' or '.join(map(str, sorted(extra_counts)))} extra channels do not fit "
            f"{original_name(output.name)!r}: check the classes, and give masks or keypoints as --extra-channels"
        )
    if len(fits) > 1:
        raise outputs.misfit("both YOLO layouts fit: choose one with --layout")
    if fits == ["yolo-objectness"] and classes == 1 and layout is None and not hints.has_objectness:
        raise outputs.misfit(
            "its rows could be one class with objectness, or finished detections (box, score, class): "
            "for the first, pass --layout yolo-objectness"
        )
    return fits[0] == "yolo-objectness", extras_by_layout[fits[0]]


YOLO = Layout(
    "one output [N,4+C+E,B]   C from --class-names or --num-classes, E from --extra-channels",
    _fits,
    _read,
    needs_flag=False,
)
YOLO_OBJECTNESS = YOLO._replace(form="one output [N,B,5+C+E]   the same")
