"""What the built-in detectors share: their canvas, their last step and their ensembles' tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE, Options
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, OperatorStep, Pipeline, detections_of, tensors_of
from boxsieve.steps.canvas import Canvas, Filter, Rounding

NETWORK_INPUTS = tensors_of(PREPROCESS, "images", "im_shape")
# All are trained at a short edge of 800 and a long one of at most 1333, which a canvas rounds up to the stride.
SHORT_EDGE, LONG_EDGE = 800, 1344
_LONGEST_PHOTO = 1333
_COARSEST_STRIDE = 32


def imagenet_canvas(options: Options, default_size: tuple[int, int], filter: Filter, rounding: Rounding) -> Canvas:
    """With sides of 800 or 1344, a photo has its training size if that fits. Otherwise it is as large as fits."""
    height, width = options.size or default_size
    if height % _COARSEST_STRIDE or width % _COARSEST_STRIDE:
        raise BoxsieveError(f"--size: expected multiples of {_COARSEST_STRIDE}, got {height}x{width}")
    canvas = Canvas(
        height, width, "pad", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), filter=options.filter or filter
    )
    if {height, width} <= {SHORT_EDGE, LONG_EDGE}:
        return dataclasses.replace(canvas, short_edge=SHORT_EDGE, long_edge=_LONGEST_PHOTO, rounding=rounding)
    return canvas


def example_inputs(canvas: Canvas) -> dict[str, torch.Tensor]:
    """The photo covers only a part, so that tracing cannot take a shortcut for unpadded input."""
    return {"images": torch.zeros(1, *canvas.shape), "im_shape": torch.tensor([[canvas.height / 2, canvas.width / 2]])}


def box_nms_step(sources: Mapping[str, str], parameters: Mapping[str, Any], options: Options) -> OperatorStep:
    defaults = {"score_thresh": 0.05, "detections_per_im": 100, "legacy_plus_one": False, **parameters}
    given = options.nms_parameters("score_thresh", "nms", "detections_per_im")
    return OperatorStep("nms", "box_with_nms_limit", defaults | given, sources)


def built_in_pipeline(
    canvas: Canvas,
    steps: Sequence[GraphStep | OperatorStep],
    nms: OperatorStep,
    class_names: Sequence[str] | None,
    options: Options,
) -> Pipeline:
    return Pipeline(
        canvas,
        [*steps, nms],
        outputs=detections_of(nms),
        tensor_model_inputs=NETWORK_INPUTS,
        tensor_model_outputs=detections_of(nms),
        class_names=class_names,
        max_batch_size=options.max_batch_size or DEFAULT_MAX_BATCH_SIZE,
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
