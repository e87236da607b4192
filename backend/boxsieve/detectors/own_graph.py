"""A user's ONNX file: its image input, what its metadata says, and the shapes that it really produces."""

import ast
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.class_names import check_class_count
from boxsieve.detectors.graphs import (
    NodeList,
    Tensor,
    accept_smaller_batches,
    cast_bytes_first,
    declared_shape,
    extract,
    prefix_names,
)
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, tensors_of
from boxsieve.steps.canvas import Canvas

INPUT_OPTIONS = ("size_range", "resize", "pad_value", "channel_order", "pixel_range", "mean", "std")
# The file's own names all get a prefix. Ours then cannot collide with them, and are safe on trtexec's command line.
_OWN = "model/"
_IMAGES = "images"
_YOLO_GREY = 114
_INPUT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8)

Samples = dict[str, np.ndarray]


def original_name(name: str) -> str:
    return name.removeprefix(_OWN)


class OwnGraph:
    def __init__(self, path: Path, options: Options, needs_size_range: bool) -> None:
        self.path, self.options = path, options
        self.model = _load(path)
        self.graph = self.model.graph
        self.metadata = {entry.key: _literal(entry.value) for entry in self.model.metadata_props}

        image = self._image_input()
        self.input_name = image.name
        self.canvas = self._canvas(image)
        self._size_notes: list[str] = []
        self._canvases = self._canvases_to_try(declared_shape(image), needs_size_range)
        self.network_samples: list[Samples] = []  # the network's outputs on each of those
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
            f"--filter {canvas.filter} --channel-order {canvas.channel_order} --pixel-range {canvas.pixel_range:g} "
            f"--mean {' '.join(f'{x:g}' for x in canvas.mean)} --std {' '.join(f'{x:g}' for x in canvas.std)}"
        ]
        if self.fixed_batch == 1:
            notes.append("The graph takes one image at a time: give it a dynamic batch axis to let Triton batch it")
        return notes + self._size_notes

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

    def sample(self, names: Sequence[str]) -> Samples:
        """Return these tensors' values for `sample_batch` noise images. Declared shapes are often missing or wrong."""
        try:
            return self.run(self._noise(self.canvas), names)
        except BoxsieveError:
            if self.fixed_batch:
                raise
            self.fixed_batch = 1  # tracing often fixes the batch size inside a graph whose input looks dynamic
            return self.run(self._noise(self.canvas), names)

    def run(self, feeds: Mapping[str, np.ndarray], names: Sequence[str]) -> Samples:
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
            given = ", ".join(map(_in_words, inputs))
            raise self.error(f"ONNX Runtime cannot run it on {given}: {' '.join(str(error).split())}") from error

    def batch_first(self, name: str, value: np.ndarray) -> Tensor:
        if value.ndim < 2 or len(value) != self.sample_batch:
            raise self.error(
                f"expected {original_name(name)!r} to have a batch axis and at least one more, as Triton needs, "
                f"but for {self.sample_batch} image(s) its shape is {list(value.shape)}: "
                "give one value per image the shape [N,1]"
            )
        return Tensor(name, value.dtype, value.shape[1:])

    def add(self, nodes: NodeList) -> None:
        self.graph.node.extend(nodes.nodes)

    def replace_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        self.graph.ClearField("node")
        self.graph.node.extend(nodes)

    def step(
        self, name: str, sources: Mapping[str, str], feeds: Sequence[Samples], results: Sequence[Samples]
    ) -> GraphStep:
        """Return the graph between the tensors of some runs, for any batch up to `max_batch_size`."""
        batch = self.fixed_batch
        inputs, outputs = ([x.declaration(batch) for x in _tensors_of(runs)] for runs in (feeds, results))
        part = extract(self.model, inputs, outputs)
        if batch and batch > 1:
            part = accept_smaller_batches(part, batch)
        cast_bytes_first(part)
        ranges = {key: [run[key].shape[1:] for run in feeds] for key in feeds[0]} if self.options.size_range else None
        largest = results[-1 if self.options.size_range else 0]
        return GraphStep(name, part, sources, ranges, {key: value.shape[1:] for key, value in largest.items()})

    def network(self, outputs: Sequence[Tensor]) -> GraphStep:
        """Call this before `notes`."""
        names = [tensor.name for tensor in outputs]
        feeds = [self._noise(canvas) for canvas in self._canvases]
        try:
            self.network_samples = [self.run(each, names) for each in feeds]
            for samples in self.network_samples:  # a traced reshape can turn a larger image into a larger batch
                for name, value in samples.items():
                    self.batch_first(name, value)
        except BoxsieveError:
            if self.options.size_range:
                raise
            feeds = [self._noise(self.canvas)]  # tracing often fixes the size inside a graph, as it does the batch
            self.network_samples = [self.run(feeds[0], names)]
            self._size_notes = [
                "The graph does not work at twice this size, so the tensor ensemble takes only this one"
            ]
        return self.step("network", tensors_of(PREPROCESS, _IMAGES), feeds, self.network_samples)

    def _noise(self, canvas: Canvas) -> Samples:
        noise = np.random.default_rng(0).random((self.sample_batch, *canvas.shape), np.float32)
        axis = (slice(None),) if canvas.channels_last else (slice(None), None, None)
        images = (noise * canvas.pixel_range - np.array(canvas.mean)[axis]) / np.array(canvas.std)[axis]
        return {_IMAGES: images.astype(canvas.dtype)}

    def _canvases_to_try(self, shape: tuple[int, ...], needs_size_range: bool) -> list[Canvas]:
        """Return the canvas and any other sizes, in order. A tensor's size stays free if it differs between them."""
        declared = shape[1:3] if self.canvas.channels_last else shape[2:]
        size = self.canvas.height, self.canvas.width
        sizes: list[Sequence[int]] = [size]
        if self.options.size_range:
            smallest, largest = self.options.size_range
            sizes = [smallest, size, largest]
            for fixed, low, usual, high in zip(declared, *sizes, strict=True):
                if not low <= usual <= high or (fixed != -1 and low != high):
                    raise self.error(
                        f"--size-range: expected a smaller and a larger size than {size[0]}x{size[1]}, "
                        f"where the input {list(shape)} is dynamic"
                    )
        elif -1 in declared and needs_size_range:
            self._size_notes = ["The plan takes only this size: give --size-range if tensor clients send others"]
        elif -1 in declared:  # twice the size is still a multiple of the network's stride
            sizes.append([2 * usual if fixed == -1 else usual for fixed, usual in zip(declared, size, strict=True)])
        return [dataclasses.replace(self.canvas, height=height, width=width) for height, width in sizes]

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
                filter=options.filter or "opencv",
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


def _tensors_of(runs: Sequence[Samples]) -> list[Tensor]:
    tensors = []
    for name, value in runs[0].items():
        axes = zip(*(run[name].shape[1:] for run in runs), strict=True)
        tensors.append(Tensor(name, value.dtype, tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes)))
    return tensors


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
