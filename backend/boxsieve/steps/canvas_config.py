"""A canvas in a model's config: the tensors that carry it, and the parameters that describe it."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model_config import ModelConfig, TensorConfig

IMAGES = "images"  # the network's input
# The same in a quarter of the bytes: scaled RGB pixels [H,W,3], and the left, top, width and height of the photo.
PIXELS, PLACEMENT = "canvas_pixels", "canvas_placement"

_DATA_TYPES = ("TYPE_FP32", "TYPE_FP16", "TYPE_UINT8")
_SET_BY_THE_TENSOR = ("height", "width", "dtype")
_PARAMETERS = [field for field in dataclasses.fields(Canvas) if field.name not in _SET_BY_THE_TENSOR]
_ALWAYS = ("resize", "filter")
_FOR_VALUES = ("pad_value", "channel_order", "channels_last", "pixel_range", "mean", "std")


def canvas_parameters(canvas: Canvas, *, values_only: bool = False) -> dict[str, Any]:
    """Return the parameters that, with the type and shape of `images`, describe a canvas, or only its values."""
    values = {field: getattr(canvas, field.name) for field in _parameters(values_only)}
    return {field.name: value for field, value in values.items() if value != field.default or field.name in _ALWAYS}


def pixel_tensors(canvas: Canvas) -> dict[str, TensorConfig]:
    return {
        PIXELS: TensorConfig("TYPE_UINT8", (canvas.height, canvas.width, 3)),
        PLACEMENT: TensorConfig("TYPE_INT32", (4,)),
    }


def read_canvas(config: ModelConfig) -> Canvas:
    """Read the canvas of a model that writes `images`."""
    values = _read(config, values_only=False)
    images = config.outputs.get(IMAGES, TensorConfig("none", ()))
    channels, size = _channels_and_size(images.dims, values["channels_last"])
    if images.data_type not in _DATA_TYPES or channels != (3,) or len(size) != 2:
        raise ValueError(
            f"output '{IMAGES}': expected {' or '.join(_DATA_TYPES)} with dims [3,H,W], "
            f"or [H,W,3] with channels_last, got {images}"
        )
    return Canvas(size[0], size[1], dtype=images.dtype.name, **values)


def read_input_canvas(config: ModelConfig) -> Canvas:
    """Read the canvas of a network that takes pixels in place of `images`."""
    size, images = config.inputs[PIXELS].dims[:2], config.inputs.get(IMAGES)
    if len(size) != 2 or images is None or images.data_type not in _DATA_TYPES:
        raise ValueError(f"input '{PIXELS}': expected dims [H,W,3], and an input '{IMAGES}' of {_DATA_TYPES[0]}")
    canvas = Canvas(size[0], size[1], dtype=images.dtype.name, **_read(config, values_only=True))
    _check_inputs(config, {IMAGES: images._replace(dims=canvas.shape), **pixel_tensors(canvas)})
    return canvas


def _check_inputs(config: ModelConfig, expected: Mapping[str, TensorConfig]) -> None:
    for name, tensor in expected.items():
        if name not in config.inputs or not tensor.agrees_with(config.inputs[name]):
            raise ValueError(f"input '{name}': expected {tensor}, got {config.inputs.get(name)}")


def _parameters(values_only: bool) -> list[dataclasses.Field[Any]]:
    return [field for field in _PARAMETERS if not values_only or field.name in _FOR_VALUES]


def _read(config: ModelConfig, values_only: bool) -> dict[str, Any]:
    kinds = typing.get_type_hints(Canvas)
    return {each.name: config.parameter(each.name, kinds[each.name], each.default) for each in _parameters(values_only)}


def _channels_and_size(dims: tuple[int, ...], channels_last: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (dims[2:], dims[:2]) if channels_last else (dims[:1], dims[1:])
