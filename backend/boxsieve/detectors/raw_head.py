"""A one-stage detector without NMS. Its layout follows from shapes, metadata and flags, and is never guessed."""

from typing import Any, NamedTuple

import numpy as np

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.own_graph import INPUT_OPTIONS, OwnGraph, original_name
from boxsieve.detectors.pipeline import DETECTIONS, NMS, OperatorStep, Pipeline, tensors_of

FORMS = """\
Understood, with N images, B boxes, C classes and E mask or keypoint channels:
  --layout yolo             one output [N,4+C+E,B]   C from --class-names or --num-classes, E from --extra-channels
  --layout yolo-objectness  one output [N,B,5+C+E]   the same
  --layout boxes-scores     boxes [N,B,4] or [N,B,C,4], and scores [N,B,C] or [N,C,B], with --box-format
  a graph with one EfficientNMS_TRT node
Oriented heads and heads that need no NMS are not supported."""

_FP32 = np.dtype(np.float32)
_COMMON_OPTIONS = (*INPUT_OPTIONS, "layout", "num_classes", "box_units", "score_format")
_LARGEST_FRACTION = 2  # normalised boxes reach somewhat beyond the image


class _Head(NamedTuple):
    operator: str
    parameters: dict[str, Any]
    inputs: list[Tensor]  # of the operator
    classes: int
    extras: int = 0
    others: tuple[Tensor, ...] = ()  # outputs that NMS does not read, such as mask prototypes


def raw_head_pipeline(own: OwnGraph) -> Pipeline:
    reader = _Reader(own)
    head = reader.read()
    others = {original_name(tensor.name): tensor._replace(name=f"carried_{i}") for i, tensor in enumerate(head.others)}
    for tensor, carried in zip(head.others, others.values(), strict=True):
        reader.nodes.add("Identity", tensor.name, output=carried.name)
    own.add(reader.nodes)

    sources = tensors_of("network", *(tensor.name for tensor in head.inputs))
    input_dims = {"boxes": [-1, -1, 4]} if len(head.inputs[0].dims) == 3 else None
    outputs = tensors_of(NMS, *DETECTIONS)
    if head.extras:
        outputs |= tensors_of(NMS, "detection_extras")
    if clashes := sorted(outputs.keys() & others.keys()):
        raise own.error(f"its output {clashes[0]!r} has the name of one that NMS adds: rename it")
    outputs = {name: f"network.{tensor.name}" for name, tensor in others.items()} | outputs
    return Pipeline(
        own.canvas,
        [
            own.network([*head.inputs, *others.values()]),
            OperatorStep(NMS, head.operator, head.parameters, sources, input_dims),
        ],
        outputs=outputs,
        twin_inputs=own.twin_inputs,
        twin_outputs=outputs,
        class_names=own.class_names(head.classes),
        max_batch_size=own.max_batch_size,
        notes=own.notes(),
    )


class _Reader:
    def __init__(self, own: OwnGraph) -> None:
        self.own, self.options, self.nodes = own, own.options, NodeList("head")
        self.samples = own.sample([info.name for info in own.graph.output])
        if any(value.ndim < 2 or len(value) != own.sample_batch for value in self.samples.values()):
            shapes = ", ".join(str(list(value.shape)) for value in self.samples.values())
            raise self._misfit(f"expected batch-first outputs, but {own.sample_batch} image(s) give {shapes}")
        self.outputs = [own.batch_first(name, value) for name, value in self.samples.items()]

    def read(self) -> _Head:
        if self.own.metadata.get("end2end") is True:
            raise self._misfit("its metadata says that its head needs no NMS: export it with end2end=False")
        if (task := self.own.metadata.get("task")) in ("obb", "classify"):
            raise self._misfit(f"its metadata says that its task is {task!r}, and not to find upright boxes")
        tables = [tensor for tensor in self.outputs if len(tensor.dims) == 2]
        pairs = self._box_and_score_pairs()
        if pairs and self.options.layout in (None, "boxes-scores"):
            return self._boxes_and_scores(pairs)
        has_value_per_box = any(len(tensor.dims) == 1 for tensor in self.outputs)  # as finished detections have
        if len(tables) == 1 and not has_value_per_box and self.options.layout != "boxes-scores":
            return self._yolo(tables[0])
        wanted = f"--layout {self.options.layout}" if self.options.layout else "any layout"
        raise self._misfit(f"its outputs do not fit {wanted}")

    def _misfit(self, cause: str) -> BoxsieveError:
        outputs = "".join(
            f"  {Tensor(original_name(name), value.dtype, value.shape[1:])}\n" for name, value in self.samples.items()
        )
        return self.own.error(f"{cause}.\nIts outputs:\n{outputs}{FORMS}")

    def _stated_classes(self) -> int | None:
        lengths = [len(names) if names else None for names in (self.options.class_names, self.own.known_class_names())]
        sources = zip(
            ("--num-classes", "--class-names", "its metadata"), (self.options.num_classes, *lengths), strict=True
        )
        counts = {source: count for source, count in sources if count is not None}
        if len(set(counts.values())) > 1:
            raise self._misfit(f"the class counts differ: {', '.join(f'{n} by {by}' for by, n in counts.items())}")
        return next(iter(counts.values()), None)

    def _yolo(self, output: Tensor) -> _Head:
        self.options.allow_only([*_COMMON_OPTIONS, "extra_channels"], "a YOLO head")
        classes = self._stated_classes()
        if classes is None:
            raise self._misfit("classes cannot be told from other channels: give --class-names or --num-classes")
        others = tuple(tensor for tensor in self.outputs if tensor is not output)
        objectness, extras = self._yolo_layout(output, classes, others)
        if self.options.score_format == "logits":
            raise self._misfit("a YOLO head must return probabilities, so --score-format logits does not apply")
        rows = self.samples[output.name] if objectness else self.samples[output.name].transpose(0, 2, 1)
        self._check_values(rows[..., :4], rows[..., 4 : 4 + objectness + classes])

        self.nodes.cast(output.name, _FP32, output="prediction")
        parameters: dict[str, Any] = {"nc": classes, "objectness": objectness}
        parameters |= self.options.nms_parameters("conf_thres", "iou_thres", "max_det")
        return _Head("yolo_nms", parameters, [Tensor("prediction", _FP32, output.dims)], classes, extras, others)

    def _yolo_layout(self, output: Tensor, classes: int, others: tuple[Tensor, ...]) -> tuple[bool, int]:
        """Return whether there is objectness, and the number of extra channels. Every channel must be accounted for."""
        metadata, layout = self.own.metadata, self.options.layout
        if self.options.extra_channels is not None:
            extra_counts = {self.options.extra_channels}
        elif isinstance(keypoints := metadata.get("kpt_shape"), list):
            if not all(isinstance(size, int) for size in keypoints):
                raise self._misfit(f"its metadata's kpt_shape is {keypoints}: give the count as --extra-channels")
            extra_counts = {int(np.prod(keypoints))}
        else:  # a segmentation head has one coefficient for each mask prototype
            extra_counts = {0, *(tensor.dims[0] for tensor in others if len(tensor.dims) == 3)}
        extras_by_layout = {"yolo": output.dims[0] - 4 - classes, "yolo-objectness": output.dims[1] - 5 - classes}
        fits = [each for each, extras in extras_by_layout.items() if extras in extra_counts and layout in (None, each)]
        if not fits:
            raise self._misfit(
                f"{classes} classes and {' or '.join(map(str, sorted(extra_counts)))} extra channels do not fit "
                f"{original_name(output.name)!r}: check the classes, and give masks or keypoints as --extra-channels"
            )
        if len(fits) > 1:
            raise self._misfit("both YOLO layouts fit: choose one with --layout")
        is_yolov5 = "stride" in metadata and "task" not in metadata
        if fits == ["yolo-objectness"] and classes == 1 and layout is None and not is_yolov5:
            raise self._misfit(
                "its rows could be one class with objectness, or finished detections (box, score, class): "
                "for the first, pass --layout yolo-objectness"
            )
        return fits[0] == "yolo-objectness", extras_by_layout[fits[0]]

    def _box_and_score_pairs(self) -> list[tuple[Tensor, Tensor]]:
        if len(self.outputs) != 2:
            return []
        return [
            (boxes, scores)
            for boxes, scores in (self.outputs, self.outputs[::-1])
            if len(scores.dims) == 2
            and any(boxes.dims in ((b, 4), (b, 1, 4), (b, c, 4)) for b, c in (scores.dims, scores.dims[::-1]))
        ]

    def _boxes_and_scores(self, pairs: list[tuple[Tensor, Tensor]]) -> _Head:
        options = self.options
        options.allow_only([*_COMMON_OPTIONS, "boxes_output", "box_format", "background_class"], "boxes and scores")
        if options.boxes_output is not None:
            pairs = [pair for pair in pairs if original_name(pair[0].name) == options.boxes_output]
        if len(pairs) != 1:
            raise self._misfit("name the output that holds the boxes with --boxes-output")
        boxes, scores = pairs[0]
        rows = boxes.dims[0]
        classes = scores.dims[1] if scores.dims[0] == rows else scores.dims[0]
        if rows == classes and options.layout is None:
            raise self._misfit("the scores could be [N,B,C] or [N,C,B]: for the first, pass --layout boxes-scores")
        if (stated := self._stated_classes()) not in (None, classes):
            raise self._misfit(f"{stated} classes are named, but {original_name(scores.name)!r} has {classes}")
        if options.box_format is None:
            raise self._misfit("say what a box's four numbers are with --box-format xyxy, yxyx or cxcywh")
        if (options.background_class or 0) >= classes:
            raise self._misfit(f"--background-class: expected less than {classes}, got {options.background_class}")
        self._check_values(self.samples[boxes.name], self.samples[scores.name])

        nodes, box_dims = self.nodes, (rows, 4) if boxes.dims == (rows, 1, 4) else boxes.dims
        value = nodes.add("Reshape", boxes.name, nodes.integers([0, -1, *box_dims[1:]]))
        if options.box_format == "yxyx":
            value = nodes.add("Gather", value, nodes.integers([1, 0, 3, 2]), axis=len(box_dims))
        nodes.cast(value, _FP32, output="boxes")
        value = scores.name if scores.dims[0] == rows else nodes.add("Transpose", scores.name, perm=[0, 2, 1])
        nodes.cast(value, _FP32, output="scores")
        parameters = {
            "box_coding": int(options.box_format == "cxcywh"),
            "score_activation": options.score_format == "logits",
            "background_class": -1 if options.background_class is None else options.background_class,
            **options.nms_parameters("score_threshold", "iou_threshold", "max_output_boxes"),
        }
        inputs = [Tensor("boxes", _FP32, box_dims), Tensor("scores", _FP32, (rows, classes))]
        return _Head("efficient_nms", parameters, inputs, classes)

    def _check_values(self, boxes: np.ndarray, scores: np.ndarray) -> None:
        """Values that contradict the defaults are a reason to ask."""
        if self.options.score_format is None and (scores.min() < 0 or scores.max() > 1):
            raise self._misfit(
                f"its class scores run from {scores.min():.3g} to {scores.max():.3g}: check the class count, "
                "or say what they are with --score-format"
            )
        if self.options.box_units is None and np.abs(boxes).max() <= _LARGEST_FRACTION:
            raise self._misfit("its boxes look like fractions of the input: pass --box-units normalized or pixels")
