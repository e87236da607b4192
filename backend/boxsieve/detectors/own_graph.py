"""A user's ONNX file: its image input, what its metadata says, and the shapes that it really produces."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.class_names import check_class_count
from boxsieve.detectors.graphs import NodeList, Tensor, accept_smaller_batches, declared_shape, extract, prefix_names
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, tensors_of
from boxsieve.serving.canvas import Canvas

INPUT_OPTIONS = ("resize", "pad_value", "channel_order", "pixel_range", "mean", "std")
# The file's own names all get a prefix. Ours then cannot collide with them, and are safe on trtexec's command line.
_OWN = "model/"
_IMAGES = "images"
_YOLO_GREY = 114
_INPUT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8)


def original_name(name: str) -> str:
    return name.removeprefix(_OWN)


class OwnGraph:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.model = _load(path)
        self.graph = self.model.graph
        self.metadata = {entry.key: _literal(entry.value) for entry in self.model.metadata_props}

        image = self._image_input()
        self.input_name = image.name
        self.canvas = self._canvas(image)
        self.fixed_batch = None if declared_shape(image)[0] == -1 else declared_shape(image)[0]
        prefix_names(self.graph, _OWN)
        self.graph.node.insert(0, onnx.helper.make_node("Identity", [_IMAGES], [_OWN + self.input_name]))
        self.images = Tensor(_IMAGES, np.dtype(self.canvas.dtype), self.canvas.shape)

    @property
    def max_batch_size(self) -> int:
        wanted = self.options.max_batch_size
        if self.fixed_batch and wanted and wanted > self.fixed_batch:
            raise self.error(f"--max-batch-size is {wanted}, but the graph's batch size is fixed at {self.fixed_batch}")
        return wanted or self.fixed_batch or DEFAULT_MAX_BATCH_SIZE

    @property
    def sample_batch(self) -> int:
        return self.fixed_batch or 2

    @property
    def twin_inputs(self) -> dict[str, str]:
        return {self.input_name: f"{PREPROCESS}.{_IMAGES}"}

    def error(self, message: str) -> BoxsieveError:
        return BoxsieveError(f"{self.path}: {message}")

    def declared_outputs(self) -> str:
        return "\n".join(f"  {_in_words(info)}" for info in self.graph.output)

    def notes(self) -> list[str]:
        """Say what was assumed, since wrong preprocessing only shows as poor detections."""
        canvas = self.canvas
        notes = [
            f"Photos are prepared as with --size {canvas.height}x{canvas.width} --resize {canvas.resize} "
            f"--channel-order {canvas.channel_order} --pixel-range {canvas.pixel_range:g} "
            f"--mean {' '.join(f'{x:g}' for x in canvas.mean)} --std {' '.join(f'{x:g}' for x in canvas.std)}"
        ]
        if self.fixed_batch == 1:
            notes.append("The graph takes one image at a time: give it a dynamic batch axis to let Triton batch it")
        return notes

    def known_class_names(self) -> list[str] | None:
        names = self.metadata.get("names")
        if isinstance(names, dict) and set(names) == set(range(len(names))):
            names = [names[index] for index in range(len(names))]
        return [str(name) for name in names] if names and isinstance(names, list) else None

    def class_names(self, classes: int) -> Sequence[str] | None:
        if self.options.class_names is not None:
            check_class_count(self.options.class_names, classes)
            return self.options.class_names
        names = self.known_class_names()
        return names if names and len(names) == classes else None

    def sample(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return these tensors' values for `sample_batch` noise images. Declared shapes are often missing or wrong."""
        noise = np.random.default_rng(0).random((self.sample_batch, *self.canvas.shape), np.float32)
        axis = (slice(None),) if self.canvas.channels_last else (slice(None), None, None)
        images = (noise * self.canvas.pixel_range - np.array(self.canvas.mean)[axis]) / np.array(self.canvas.std)[axis]
        feeds = {_IMAGES: images.astype(self.canvas.dtype)}
        try:
            return self.run(feeds, names)
        except BoxsieveError:
            if self.fixed_batch:
                raise
            self.fixed_batch = 1  # tracing often fixes the batch size inside a graph whose input looks dynamic
            return self.run({_IMAGES: feeds[_IMAGES][:1]}, names)

    def run(self, feeds: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
        onnxruntime = import_extra("onnxruntime", "onnx")
        names = list(dict.fromkeys(names))
        inputs = [Tensor(name, value.dtype, value.shape[1:]).declaration(len(value)) for name, value in feeds.items()]
        part = extract(self.model, inputs, [onnx.ValueInfoProto(name=name) for name in names])
        quiet = onnxruntime.SessionOptions()
        quiet.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(part.SerializeToString(), quiet, providers=["CPUExecutionProvider"])
            return dict(zip(names, session.run(names, dict(feeds)), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise self.error(f"ONNX Runtime cannot run it on {self.images}: {' '.join(str(error).split())}") from error

    def batch_first(self, name: str, value: np.ndarray) -> Tensor:
        if value.ndim < 2 or len(value) != self.sample_batch:
            raise self.error(
                f"expected {original_name(name)!r} to have a batch axis and at least one more, "
                f"but for {self.sample_batch} image(s) its shape is {list(value.shape)}"
            )
        return Tensor(name, value.dtype, value.shape[1:])

    def add(self, nodes: NodeList) -> None:
        self.graph.node.extend(nodes.nodes)

    def replace_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        self.graph.ClearField("node")
        self.graph.node.extend(nodes)

    def part(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> onnx.ModelProto:
        """Return the graph between these tensors, for any batch up to `max_batch_size`."""
        batch = self.fixed_batch
        part = extract(self.model, [x.declaration(batch) for x in inputs], [x.declaration(batch) for x in outputs])
        return accept_smaller_batches(part, batch) if batch and batch > 1 else part

    def network(self, outputs: Sequence[Tensor]) -> GraphStep:
        return GraphStep("network", self.part([self.images], outputs), tensors_of(PREPROCESS, _IMAGES))

    def _image_input(self) -> onnx.ValueInfoProto:
        weights = {tensor.name for tensor in self.graph.initializer}
        inputs = [info for info in self.graph.input if info.name not in weights]
        if len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in _INPUT_TYPES:
            shape = declared_shape(inputs[0])
            if len(shape) == 4 and 3 in (shape[1], shape[3]):
                return inputs[0]
        found = ", ".join(map(_in_words, inputs))
        raise self.error(f"expected one input, [N,3,H,W] or [N,H,W,3] of float32, float16 or uint8, got {found}")

    def _canvas(self, image: onnx.ValueInfoProto) -> Canvas:
        options, shape = self.options, declared_shape(image)
        dtype, channels_last = Tensor.declared_by(image).dtype.name, shape[1] != 3
        height, width = self._size(shape[1:3] if channels_last else shape[2:])
        pixel_range = options.pixel_range or (255 if dtype == "uint8" else 1)
        mean, std = tuple(options.mean or (0.0,) * 3), tuple(options.std or (1.0,) * 3)
        if options.pixel_range is None and max(*mean, *std) > pixel_range:
            raise BoxsieveError("--mean or --std is above 1: add --pixel-range 255 if they are for pixels of 0 to 255")
        try:
            return Canvas(
                height,
                width,
                resize=options.resize or "letterbox",
                pad_value=_YOLO_GREY if options.pad_value is None else options.pad_value,
                channel_order=options.channel_order or "rgb",
                channels_last=channels_last,
                pixel_range=pixel_range,
                mean=mean,
                std=std,
                normalized_boxes=options.box_units == "normalized",
                dtype=dtype,
            )
        except ValueError as error:
            raise self.error(str(error)) from error

    def _size(self, declared: tuple[int, ...]) -> tuple[int, ...]:
        if self.options.size is not None:
            if any(fixed not in (-1, given) for fixed, given in zip(declared, self.options.size, strict=True)):
                raise self.error(f"--size differs from the graph's own {'x'.join(map(str, declared))}")
            return self.options.size
        if -1 not in declared:
            return declared
        match self.metadata.get("imgsz"):
            case [int(height), int(width)]:
                return height, width
        raise self.error("the input's height and width are dynamic: choose them with --size, such as --size 640x640")


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and ONNX's own, for a missing file of weights
        raise BoxsieveError(f"{path} cannot be read as ONNX: {error}") from error
    if not model.graph.node:
        raise BoxsieveError(f"{path} cannot be read as ONNX: it holds no graph")
    return model


def _in_words(info: onnx.ValueInfoProto) -> str:
    element_type = onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type).lower()
    return f"{original_name(info.name)!r} {element_type} {list(declared_shape(info))}"


def _literal(text: str) -> Any:
    """Ultralytics writes its metadata as Python literals, and words as they are."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
