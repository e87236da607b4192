"""A canvas in a model's config: the tensor `images`, and the parameters that describe it."""

import dataclasses
import typing
from typing import Any

from boxsieve.core.errors import ConfigError
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model_config import ModelConfig, TensorConfig

IMAGES = "images"  # the network's input

_DATA_TYPES = ("TYPE_FP32", "TYPE_FP16", "TYPE_UINT8")
_FIELDS = {field.name: field for field in dataclasses.fields(Canvas)}
_FOR_PREPROCESSING = [name for name in _FIELDS if name not in ("height", "width", "dtype")]
_FOR_NORMALIZING = ["pad_value", "channel_order", "channels_last", "pixel_range", "mean", "std", "stride"]


def canvas_parameters(canvas: Canvas) -> dict[str, Any]:
    """Return the parameters that, with the type and shape of the output `images`, describe a canvas."""
    largest = {"canvas_size": [canvas.height, canvas.width]} if canvas.follows_photo else {}
    return {"resize": canvas.resize, "filter": canvas.filter} | largest | _changed(canvas, _FOR_PREPROCESSING)


def input_canvas_parameters(canvas: Canvas) -> dict[str, Any]:
    """Return those of a network that takes scaled photos in place of `images`, whose size may be free."""
    unpadded = {"resize": "fit"} if canvas.resize == "fit" else {}
    return {"canvas_size": [canvas.height, canvas.width]} | unpadded | _changed(canvas, _FOR_NORMALIZING)


def read_canvas(config: ModelConfig) -> Canvas:
    values = _read(config, _FOR_PREPROCESSING)
    images = config.outputs.get(IMAGES, TensorConfig("none", ()))
    channels, size = (
        (images.dims[2:], images.dims[:2]) if values["channels_last"] else (images.dims[:1], images.dims[1:])
    )
    if images.data_type not in _DATA_TYPES or channels != (len(values["mean"]),) or len(size) != 2:
        raise ConfigError(
            f"output '{IMAGES}': expected {' or '.join(_DATA_TYPES)} with dims [3,H,W], "
            f"or [H,W,3] with channels_last, and a mean for each channel, got {images}"
        )
    if values["resize"] == "fit" or values["stride"] is not None:
        if size != (-1, -1):
            raise ConfigError(f"output '{IMAGES}': expected sides of -1 with resize fit or a stride, got {images}")
        size = config.parameter("canvas_size", tuple[int, int])
    return Canvas(size[0], size[1], dtype=images.dtype.name, **values)


def read_input_canvas(config: ModelConfig) -> Canvas:
    (height, width), images = config.parameter("canvas_size", tuple[int, int]), config.inputs.get(IMAGES)
    if images is None or images.data_type not in _DATA_TYPES:
        raise ConfigError(f"input '{IMAGES}': expected {' or '.join(_DATA_TYPES)}, got {images}")
    canvas = Canvas(height, width, dtype=images.dtype.name, **_read(config, ["resize", *_FOR_NORMALIZING]))
    if not images.agrees_with(images._replace(dims=canvas.shape)):
        raise ConfigError(f"input '{IMAGES}': expected it to take the canvas, {list(canvas.shape)}, got {images}")
    return canvas


def _changed(canvas: Canvas, names: list[str]) -> dict[str, Any]:
    return {name: getattr(canvas, name) for name in names if getattr(canvas, name) != _FIELDS[name].default}


def _read(config: ModelConfig, names: list[str]) -> dict[str, Any]:
    kinds = typing.get_type_hints(Canvas)
    return {name: config.parameter(name, kinds[name], _FIELDS[name].default) for name in names}
