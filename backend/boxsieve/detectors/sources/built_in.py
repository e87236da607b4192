"""What the built-in detectors share: their canvas, their tracing, their last step and their ensembles' tensors."""

import dataclasses
import io
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import nn

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import BATCH_AXIS, Tensor, extract
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, IMAGENET_MEAN, IMAGENET_STD
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, OperatorStep, Pipeline, detections_of, tensors_of
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas, Filter, Rounding

OPSET = 17  # the first with LayerNormalization, and every TensorRT 10 reads it
NETWORK_INPUTS = tensors_of(PREPROCESS, "images", "im_shape")
_SHORT_EDGE, _LONG_EDGE = 800, 1333  # at which all are trained, unless their files say otherwise
_COARSEST_STRIDE = 32
_USUAL_PHOTO = 4, 3  # for which a plan is tuned
_TRACED_SIZE = 96, 160


def imagenet_canvas(source: Source, filter: Filter, rounding: Rounding) -> Canvas:
    """A photo runs at its training size, padded to the stride.

    `--size` fixes the canvas. Where each side is a padded training edge, a photo keeps that size if it fits.
    Otherwise it is as large as fits.
    """
    edges = source.short_edge or _SHORT_EDGE, source.long_edge or _LONG_EDGE
    padded = [edge + -edge % _COARSEST_STRIDE for edge in edges]
    height, width = source.size or (max(padded),) * 2
    if height % _COARSEST_STRIDE or width % _COARSEST_STRIDE:
        origin = source.origins.get("size", "--size")
        raise BoxsieveError(f"{origin}: expected multiples of {_COARSEST_STRIDE}, got {height}x{width}")
    canvas = Canvas(
        height,
        width,
        "stretch" if source.resize == "stretch" else "pad",
        pixel_range=source.pixel_range or 1.0,
        mean=tuple(source.mean or IMAGENET_MEAN),
        std=tuple(source.std or IMAGENET_STD),
        filter=source.filter or filter,
    )
    if canvas.resize == "pad" and {height, width} <= set(padded):
        canvas = dataclasses.replace(canvas, short_edge=edges[0], long_edge=edges[1], rounding=rounding)
    return canvas if source.size else dataclasses.replace(canvas, stride=_COARSEST_STRIDE)


def example_map(canvas: Canvas, channels: int, stride: int = 1) -> torch.Tensor:
    """Return an image or a feature map to trace with. Where sizes stay free, a small one will do."""
    height, width = _TRACED_SIZE if canvas.follows_photo else (canvas.height, canvas.width)
    return torch.zeros(1, channels, height // stride, width // stride)


def example_inputs(canvas: Canvas) -> dict[str, torch.Tensor]:
    """The photo covers only a part, so that tracing cannot take a shortcut for unpadded input."""
    images = example_map(canvas, 3)
    return {"images": images, "im_shape": torch.tensor([images.shape[2:]]) / 2}


def traced_step(
    name: str,
    module: nn.Module,
    canvas: Canvas,
    inputs: Mapping[str, torch.Tensor],
    sources: Mapping[str, str],
    output_names: Sequence[str],
    map_strides: Mapping[str, int] | None = None,
) -> GraphStep:
    """`inputs` are examples, in the order of `forward`'s.

    `map_strides` names the tensors whose last two axes follow the canvas, as those of `images` do.
    """
    if not canvas.follows_photo:
        return GraphStep(name, _trace(module, inputs, output_names, ()), sources)
    strides = {"images": 1, **(map_strides or {})}
    graph = _trace(module, inputs, output_names, strides)

    def dims_at(info: onnx.ValueInfoProto, *size: int) -> tuple[int, ...]:
        dims = Tensor.declared_by(info).dims
        return (*dims[:-2], *(-(-side // strides[info.name]) for side in size)) if info.name in strides else dims

    # A plan's profile is a box, so it reaches to a square that holds both upright and wide photos.
    usual = canvas.size_around([canvas.place(*_USUAL_PHOTO)])[::-1]
    sizes = (_COARSEST_STRIDE, _COARSEST_STRIDE), usual, (canvas.height, canvas.width)
    ranges = {info.name: [dims_at(info, *size) for size in sizes] for info in graph.graph.input}
    largest = {info.name: dims_at(info, *canvas.largest_size[::-1]) for info in graph.graph.output}
    return GraphStep(name, graph, sources, ranges, largest)


def _trace(
    module: nn.Module, inputs: Mapping[str, torch.Tensor], output_names: Sequence[str], free: Collection[str]
) -> onnx.ModelProto:
    """The batch stays free, and so do the last two axes of the tensors in `free`."""

    def declaration(name: str, example: torch.Tensor) -> onnx.ValueInfoProto:
        dims = tuple(map(int, example.shape[1:]))
        return Tensor(name, example.numpy().dtype, (*dims[:-2], -1, -1) if name in free else dims).declaration()

    axes = {name: {2: f"{name}_rows", 3: f"{name}_columns"} if name in free else {} for name in inputs}
    examples = tuple(inputs.values())
    results: list[torch.Tensor] = []
    file = io.BytesIO()
    with module.register_forward_hook(lambda _, __, output: results.extend(output)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the sizes that tracing fixes, which are fixed on purpose
        torch.onnx.export(
            module.eval().requires_grad_(False),
            examples,
            file,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: {0: BATCH_AXIS} | axes[name] for name in inputs},
            opset_version=OPSET,
            dynamo=False,
        )
        # The exporter loses track of output sizes, which Triton's configs need.
        outputs = list(map(declaration, output_names, results))
    model = onnx.load_from_string(file.getvalue())
    return extract(model, [declaration(info.name, inputs[info.name]) for info in model.graph.input], outputs)


def box_nms_step(sources: Mapping[str, str], parameters: Mapping[str, Any], source: Source) -> OperatorStep:
    defaults = {"score_thresh": 0.05, "detections_per_im": 100, "legacy_plus_one": False, **parameters}
    given = source.nms_parameters("score_thresh", "nms", "detections_per_im")
    return OperatorStep("nms", "box_with_nms_limit", defaults | given, sources)


def built_in_pipeline(
    canvas: Canvas,
    steps: Sequence[GraphStep | OperatorStep],
    nms: OperatorStep,
    class_names: Sequence[str] | None,
    source: Source,
) -> Pipeline:
    return Pipeline(
        canvas,
        [*steps, nms],
        outputs=detections_of(nms),
        tensor_model_inputs=NETWORK_INPUTS,
        tensor_model_outputs=detections_of(nms),
        class_names=class_names,
        max_batch_size=source.max_batch_size or DEFAULT_MAX_BATCH_SIZE,
        notes=_about_smaller_photos(canvas),
    )


def _about_smaller_photos(canvas: Canvas) -> list[str]:
    sides = {"upright": canvas.height, "landscape": canvas.width}
    if not (kinds := [kind for kind, side in sides.items() if side < (canvas.long_edge or 0)]):
        return []
    return [
        f"On this canvas, {' and '.join(kinds)} photos are scaled smaller than the detector's framework scales them: "
        "without --size, each runs at its own size"
    ]
