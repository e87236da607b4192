"""A user's ONNX file as a value: its graph, what its metadata says, and what it really computes."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.class_names import check_class_count
from boxsieve.detectors.edits.names import with_prefix
from boxsieve.detectors.graphs import NodeList, Tensor, declared_shape, extract, in_words, with_nodes
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.pipeline import PREPROCESS
from boxsieve.detectors.sources.image_input import canvas_for, image_input
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES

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

    @classmethod
    def of(cls, path: Path, model: onnx.ModelProto, options: Options, hints: Hints) -> "OnnxFile":
        try:
            image = image_input(model.graph)
            canvas = canvas_for(image, options, hints.size)
        except ValueError as error:
            raise BoxsieveError(f"{path}: {error}") from error
        model, shape = with_prefix(model, _OWN), declared_shape(image)
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [IMAGES], [_OWN + image.name]))
        fixed_batch = None if shape[0] == -1 else shape[0]
        return cls(path, options, model, metadata_of(model), hints, image.name, shape, canvas, fixed_batch)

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
    def twin_inputs(self) -> dict[str, str]:
        return {self.input_name: f"{PREPROCESS}.{IMAGES}"}

    def error(self, message: str) -> BoxsieveError:
        return BoxsieveError(f"{self.path}: {message}")

    def declared_outputs(self) -> str:
        return "\n".join(f"  {in_words(info, _OWN)}" for info in self.graph.output)

    def class_names(self, classes: int) -> Sequence[str] | None:
        if self.options.class_names is not None:
            check_class_count(self.options.class_names, classes)
            return self.options.class_names
        names = self.hints.class_names
        return names if names and len(names) == classes else None

    def sampled(self, names: Sequence[str]) -> tuple["OnnxFile", Samples]:
        """Return the file with the batch size that works, and these tensors' values for noise images.

        Declared shapes are often missing or wrong.
        """
        try:
            return self, self.run(self.noise(self.canvas), names)
        except BoxsieveError:
            if self.fixed_batch:
                raise
            # Tracing often fixes the batch size inside a graph whose input looks dynamic.
            return replace(self, fixed_batch=1).sampled(names)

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

    def noise(self, canvas: Canvas) -> Samples:
        noise = np.random.default_rng(0).random((self.sample_batch, *canvas.shape), np.float32)
        axis = (slice(None),) if canvas.channels_last else (slice(None), None, None)
        images = (noise * canvas.pixel_range - np.array(canvas.mean)[axis]) / np.array(canvas.std)[axis]
        return {IMAGES: images.astype(canvas.dtype)}


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and ONNX's own, for a missing file of weights
        raise BoxsieveError(f"{path} cannot be read as ONNX: {error}") from error
    if not model.graph.node:
        raise BoxsieveError(f"{path} cannot be read as ONNX: it holds no graph")
    return model


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    return {entry.key: _literal(entry.value) for entry in model.metadata_props}


def _literal(text: str) -> Any:
    """Ultralytics writes its metadata as Python literals, and words as they are."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
