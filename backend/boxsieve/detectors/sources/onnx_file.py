"""A user's ONNX file as a value: its graph, what its metadata says, and what it really computes."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxsieve.core.class_names import names_by_class
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.edits.batches import with_batch_axes
from boxsieve.detectors.edits.names import with_prefix
from boxsieve.detectors.graphs import NodeList, Tensor, dependents, extract, in_words, with_nodes
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.pipeline import PREPROCESS, tensors_of
from boxsieve.detectors.sources.image_input import canvas_for, inputs_of
from boxsieve.detectors.sources.linked_weights import read_linked_weights
from boxsieve.detectors.sources.node_order import sort_nodes
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES
from boxsieve.steps.further_inputs import FURTHER_INPUTS, further_input

# The file's own names all get a prefix. Ours then cannot collide with them, and are safe on trtexec's command line.
_OWN = "model/"

Samples = dict[str, np.ndarray]


def original_name(name: str) -> str:
    return name.removeprefix(_OWN)


class Hints(NamedTuple):
    """What a toolkit says about its file, which spares the user a flag."""

    size: tuple[int, int] | None = None  # of an input that leaves it free
    class_names: Sequence[str] | None = None
    keypoint_shape: Sequence[Any] | None = None
    has_objectness: bool = False


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    options: Options
    model: onnx.ModelProto  # its input is called `images`
    metadata: Mapping[str, Any]
    hints: Hints
    input_name: str  # as the file has it
    input_shape: tuple[int, ...]
    canvas: Canvas
    fixed_batch: int | None
    further_inputs: Sequence[Tensor] = ()  # these keep their names
    has_free_channels: bool = False

    @classmethod
    def of(cls, path: Path, model: onnx.ModelProto, options: Options, hints: Hints) -> "OnnxFile":
        try:
            inputs = inputs_of(model.graph)
            canvas = canvas_for(inputs, options, hints.size)
        except ValueError as error:
            raise BoxsieveError(f"{path}: {error}") from error
        model, name, shape, nodes = with_prefix(model, _OWN), inputs.image.name, inputs.shape, NodeList("input")
        if inputs.lacks_batch_axis:
            nodes.add("Gather", IMAGES, nodes.integers(0), output=_OWN + name)
        else:
            nodes.add("Identity", IMAGES, output=_OWN + name)
        for tensor in inputs.further:
            nodes.add("Identity", tensor.name, output=_OWN + tensor.name)
        for node in reversed(nodes.nodes):
            model.graph.node.insert(0, node)
        batch, has_free_channels = None if shape[0] == -1 else shape[0], shape[inputs.channel_axis] == -1
        metadata = metadata_of(model)
        return cls(path, options, model, metadata, hints, name, shape, canvas, batch, inputs.further, has_free_channels)

    @property
    def graph(self) -> onnx.GraphProto:
        return self.model.graph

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
    def tensor_model_inputs(self) -> dict[str, str]:
        further = tensors_of(PREPROCESS, *(tensor.name for tensor in self.further_inputs))
        return {self.input_name: f"{PREPROCESS}.{IMAGES}", **further}

    def error(self, message: str) -> BoxsieveError:
        return BoxsieveError(f"{self.path}: {message}")

    def declared_outputs(self) -> str:
        return "\n".join(f"  {in_words(info, _OWN)}" for info in self.graph.output)

    def class_names(self, classes: int) -> Sequence[str] | None:
        if self.options.class_names is not None:
            return names_by_class(self.options.class_names, classes, background=self.options.background_class)
        names = self.hints.class_names
        return names if names and len(names) == classes else None

    def sampled(self, names: Sequence[str], *, shared: Sequence[str] = ()) -> tuple["OnnxFile", Samples]:
        """Return the file with the batch size and channels that work, and these tensors' values for noise images.

        Declared shapes are often missing or wrong. The `shared` tensors need no batch axis.
        """
        try:
            file, samples = self._with_working_batch(names, shared)
        except BoxsieveError as error:
            if not self.has_free_channels:
                raise
            grey = replace(self.canvas, mean=self.canvas.mean[:1], std=self.canvas.std[:1])
            try:
                file, samples = replace(self, canvas=grey)._with_working_batch(names, shared)
            except BoxsieveError:
                raise error from None
        photo_boxes = file._gives_photo_boxes({name: samples[name] for name in names})
        return replace(file, canvas=replace(file.canvas, photo_boxes=photo_boxes)), samples

    def _with_working_batch(self, names: Sequence[str], shared: Sequence[str]) -> tuple["OnnxFile", Samples]:
        """Tracing often fixes the batch size inside a graph whose input looks dynamic, or folds the batch axis away."""
        try:
            samples = self.run(self.noise(self.canvas), [*names, *shared])
        except BoxsieveError:
            if self.fixed_batch:
                raise
            return replace(self, fixed_batch=1)._with_working_batch(names, shared)
        folded = [name for name in dict.fromkeys(names) if samples[name].shape[:1] != (self.sample_batch,)]
        if folded and not self.fixed_batch:
            return replace(self, fixed_batch=1)._with_working_batch(names, shared)
        if not folded or self.fixed_batch != 1:
            return self, samples
        file = replace(self, model=with_batch_axes(self.model, folded))
        return file, samples | {name: samples[name][None] for name in folded}

    def _gives_photo_boxes(self, samples: Samples) -> bool:
        """Whether the graph uses the photo's size, which it is told, to scale its boxes."""
        told = [tensor.name for tensor in self.further_inputs if FURTHER_INPUTS[tensor.name].tells_photo_size]
        if not told or dependents(self.graph, told).isdisjoint(samples):
            return self.canvas.photo_boxes
        doubled = self.run(self.noise(self.canvas, (2 * self.canvas.width, 2 * self.canvas.height)), list(samples))
        ratios = []
        for name, value in samples.items():
            changed = (value != 0) & ~np.isclose(value, doubled[name], equal_nan=True)
            ratios += (doubled[name][changed] / value[changed]).tolist()
        if ratios and abs(np.median(ratios) - 2) > 0.1:
            raise self.error(
                f"it reads {' and '.join(told)}, but does not take its boxes to the photo's size with that"
            )
        return bool(ratios)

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
            given = ", ".join(map(in_words, inputs))
            raise self.error(f"ONNX Runtime cannot run it on {given}: {' '.join(str(error).split())}") from error

    def batch_first(self, name: str, value: np.ndarray) -> Tensor:
        if value.ndim < 2 or len(value) != self.sample_batch:
            raise self.error(
                f"expected {original_name(name)!r} to have a batch axis and at least one more, as Triton needs, "
                f"but for {self.sample_batch} image(s) its shape is {list(value.shape)}: "
                "give one value per image the shape [N,1]"
            )
        return Tensor(name, value.dtype, value.shape[1:])

    def followed_by(self, nodes: NodeList) -> "OnnxFile":
        return self.with_nodes([*self.graph.node, *nodes.nodes])

    def with_nodes(self, nodes: Iterable[onnx.NodeProto]) -> "OnnxFile":
        return replace(self, model=with_nodes(self.model, nodes))

    def noise(self, canvas: Canvas, photo: tuple[int, int] | None = None) -> Samples:
        """Return the graph's inputs for photos of this width and height, or else of the canvas's."""
        photo = photo or (canvas.width, canvas.height)
        shape = canvas.shape_at(*canvas.size_around([canvas.place(*photo)]))
        noise = np.random.default_rng(0).random((self.sample_batch, *shape), np.float32)
        axis = (slice(None),) if canvas.channels_last else (slice(None), None, None)
        images = (noise * canvas.pixel_range - np.array(canvas.mean)[axis]) / np.array(canvas.std)[axis]
        photos = [photo] * self.sample_batch
        further = {name: further_input(name, dtype, dims, canvas, photos) for name, dtype, dims in self.further_inputs}
        return {IMAGES: images.astype(canvas.dtype), **further}


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it holds no graph")
        read_linked_weights(model, path)
        sort_nodes(model.graph)
    except Exception as error:  # protobuf's errors share no narrower base
        raise BoxsieveError(f"{path} cannot be read as ONNX: {error}") from error
    return model


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    return {entry.key: _literal(entry.value) for entry in model.metadata_props}


def _literal(text: str) -> Any:
    """Ultralytics writes its metadata as Python literals, and words as they are."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
