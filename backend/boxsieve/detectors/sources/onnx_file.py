"""A user's ONNX file as a value: its graph, what is known about it, and what it really computes."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxsieve.core.class_names import names_by_class
from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.edits.batches import with_batch_axes
from boxsieve.detectors.graphs import NodeList, Tensor, dependents, extract, in_words, with_nodes, with_prefix
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE
from boxsieve.detectors.pipeline import PREPROCESS, tensors_of
from boxsieve.detectors.sources.image_input import GraphInputs, canvas_of, inputs_of, with_stand_ins
from boxsieve.detectors.sources.model_file import metadata_of
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES
from boxsieve.steps.further_inputs import FURTHER_INPUTS, further_input

# The file's own names all get a prefix. Ours then cannot collide with them, and are safe on trtexec's command line.
_OWN = "model/"

Samples = dict[str, np.ndarray]


def original_name(name: str) -> str:
    return name.removeprefix(_OWN)


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    source: Source
    model: onnx.ModelProto  # its input is called `images`
    metadata: Mapping[str, Any]
    inputs: GraphInputs  # with the file's own names
    fixed_batch: int | None
    channels: int
    photo_boxes: bool | None = None  # as in `Canvas`, once a run or the family has shown it

    @classmethod
    def of(cls, path: Path, model: onnx.ModelProto, source: Source) -> "OnnxFile":
        try:
            inputs = inputs_of(model.graph)
        except ValueError as error:
            raise BoxsieveError(f"{path}: {error}") from error
        model, name, nodes = with_prefix(model, _OWN), inputs.image.name, NodeList("input")
        if inputs.lacks_batch_axis:
            nodes.add("Gather", IMAGES, nodes.integers(0), output=_OWN + name)
        else:
            nodes.add("Identity", IMAGES, output=_OWN + name)
        for tensor in inputs.further:
            nodes.add("Identity", tensor.name, output=_OWN + tensor.name)
        for node in reversed(nodes.nodes):
            model.graph.node.insert(0, node)
        batch = None if inputs.shape[0] == -1 else inputs.shape[0]
        return cls(path, source, model, metadata_of(model), inputs, batch, 1 if inputs.channels == 1 else 3)

    def knowing(self, origin: str, **facts: Any) -> "OnnxFile":
        return replace(self, source=self.source.knowing(origin, **facts))

    def taking(self, origin: str, **facts: Any) -> "OnnxFile":
        return replace(self, source=self.source.taking(origin, **facts))

    @functools.cached_property
    def canvas(self) -> Canvas:
        """To try the graph with. It is the canvas to serve only once `known_canvas` does not refuse."""
        return self._canvas(with_stand_ins(self.source))

    def known_canvas(self) -> Canvas:
        return self._canvas(self.source)

    def _canvas(self, source: Source) -> Canvas:
        try:
            canvas = canvas_of(source, self.inputs, self.channels)
        except ValueError as error:
            raise self.error(str(error)) from error
        # DETR's boxes are fractions of what its mask leaves.
        by_mask = canvas.normalized_boxes and any(tensor.name == "pixel_mask" for tensor in self.further_inputs)
        return replace(canvas, photo_boxes=by_mask if self.photo_boxes is None else self.photo_boxes)

    @property
    def further_inputs(self) -> Sequence[Tensor]:
        """These keep their names in `model`."""
        return self.inputs.further

    @property
    def graph(self) -> onnx.GraphProto:
        return self.model.graph

    @property
    def max_batch_size(self) -> int:
        wanted = self.source.max_batch_size
        if self.fixed_batch and wanted and wanted > self.fixed_batch:
            raise self.error(f"--max-batch-size is {wanted}, but the graph's batch size is fixed at {self.fixed_batch}")
        return wanted or self.fixed_batch or DEFAULT_MAX_BATCH_SIZE

    @property
    def sample_batch(self) -> int:
        return self.fixed_batch or 2

    @property
    def tensor_model_inputs(self) -> dict[str, str]:
        further = tensors_of(PREPROCESS, *(tensor.name for tensor in self.further_inputs))
        return {self.inputs.image.name: f"{PREPROCESS}.{IMAGES}", **further}

    def error(self, message: str) -> BoxsieveError:
        return BoxsieveError(f"{self.path}: {message}")

    def declared_outputs(self) -> str:
        return "\n".join(f"  {in_words(info, _OWN)}" for info in self.graph.output)

    def class_names(self, classes: int) -> Sequence[str] | None:
        names = self.source.class_names
        if names is not None and self.source.is_told("class_names"):
            return names_by_class(names, classes, background=self.source.background_class)
        return names if names and len(names) == classes else None

    def sampled(self, names: Sequence[str], *, shared: Sequence[str] = ()) -> tuple["OnnxFile", Samples]:
        """Return the file with the batch size and channels that work, and these tensors' values for noise images.

        Declared shapes are often missing or wrong. The `shared` tensors need no batch axis.
        """
        try:
            file, samples = self._with_working_batch(names, shared)
        except BoxsieveError as error:
            if self.inputs.channels != -1:
                raise
            try:
                file, samples = replace(self, channels=1)._with_working_batch(names, shared)
            except BoxsieveError:
                raise error from None
        return replace(file, photo_boxes=file._gives_photo_boxes({name: samples[name] for name in names})), samples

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

    def _gives_photo_boxes(self, samples: Samples) -> bool | None:
        """Whether the graph uses the photo's size, which it is told, to scale its boxes."""
        told = [tensor.name for tensor in self.further_inputs if FURTHER_INPUTS[tensor.name].tells_photo_size]
        if not told or dependents(self.graph, told).isdisjoint(samples):
            return self.photo_boxes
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
        quiet.log_severity_level, quiet.intra_op_num_threads = 4, usable_cores()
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
