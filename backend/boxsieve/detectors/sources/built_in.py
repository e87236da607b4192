"""What the built-in detectors share: their canvas, their tracing, their last step and their ensembles' tensors."""

import dataclasses
import io
import warnings
from collections.abc import Mapping, Sequence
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
# All are trained at a short edge of 800 and a long one of at most 1333, which a canvas rounds up to the stride.
SHORT_EDGE, LONG_EDGE = 800, 1344
_LONGEST_PHOTO = 1333
_COARSEST_STRIDE = 32


def imagenet_canvas(source: Source, default_size: tuple[int, int], filter: Filter, rounding: Rounding) -> Canvas:
    """With sides of 800 or 1344, a photo has its training size if that fits. Otherwise it is as large as fits."""
    height, width = source.size or default_size
    if height % _COARSEST_STRIDE or width % _COARSEST_STRIDE:
        raise BoxsieveError(f"--size: expected multiples of {_COARSEST_STRIDE}, got {height}x{width}")
    canvas = Canvas(height, width, "pad", mean=IMAGENET_MEAN, std=IMAGENET_STD, filter=source.filter or filter)
    if {height, width} <= {SHORT_EDGE, LONG_EDGE}:
        return dataclasses.replace(canvas, short_edge=SHORT_EDGE, long_edge=_LONGEST_PHOTO, rounding=rounding)
    return canvas


def example_inputs(canvas: Canvas) -> dict[str, torch.Tensor]:
    """The photo covers only a part, so that tracing cannot take a shortcut for unpadded input."""
    return {"images": torch.zeros(1, *canvas.shape), "im_shape": torch.tensor([[canvas.height / 2, canvas.width / 2]])}


def trace(module: nn.Module, inputs: Mapping[str, torch.Tensor], output_names: Sequence[str]) -> onnx.ModelProto:
    """Return a graph whose only free size is the batch. `inputs` are examples, in the order of `forward`'s."""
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
            dynamic_axes={name: {0: BATCH_AXIS} for name in inputs},
            opset_version=OPSET,
            dynamo=False,
        )
        # The exporter loses track of output sizes, which Triton's configs need.
        outputs = [
            Tensor(name, result.numpy().dtype, tuple(map(int, result.shape[1:]))).declaration()
            for name, result in zip(output_names, results, strict=True)
        ]
    model = onnx.load_from_string(file.getvalue())
    return extract(model, list(model.graph.input), outputs)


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
        notes=[]
        if canvas.short_edge is None or canvas.height == canvas.width == LONG_EDGE
        else [_smaller_photos(canvas)],
    )


def _smaller_photos(canvas: Canvas) -> str:
    kinds = [kind for kind, side in (("upright", canvas.height), ("landscape", canvas.width)) if side < LONG_EDGE]
    return (
        f"On this canvas, {' and '.join(kinds)} photos are scaled smaller than the detector's framework scales them: "
        f"--size {LONG_EDGE} has room for all"
    )
