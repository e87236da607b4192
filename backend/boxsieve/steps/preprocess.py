"""The first step of an ensemble: from encoded photos to a network's input, and the way back for its boxes."""

import dataclasses
import io
import os
import typing
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from boxsieve.steps.canvas import Canvas
from boxsieve.steps.limits import PhotoLimits
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.photos import decode_photo, open_photo
from boxsieve.steps.step import Answer, Request

INPUT = "image"
CANVAS_OUTPUT = "images"
# FP32, per photo: its height and width on the canvas; scale x, y and offset x, y; its own height and width.
GEOMETRY_OUTPUTS = {"im_shape": 2, "output_transform": 4, "output_size": 2}

_CANVAS_DTYPES = {"TYPE_FP32": "float32", "TYPE_FP16": "float16", "TYPE_UINT8": "uint8"}
_SET_BY_THE_OUTPUT = ("height", "width", "dtype")
_PARAMETERS = [field for field in dataclasses.fields(Canvas) if field.name not in _SET_BY_THE_OUTPUT]


def canvas_parameters(canvas: Canvas) -> dict[str, Any]:
    """Return the config parameters that, with the `images` output's type and shape, describe a canvas."""
    values = {field: getattr(canvas, field.name) for field in _PARAMETERS}
    return {field.name: value for field, value in values.items() if value != field.default or field.name == "resize"}


class PreprocessStep:
    def __init__(self, config: ModelConfig) -> None:
        self._canvas = _read_canvas(config)
        self._limits = PhotoLimits.from_config(config)
        # Pillow's own guard stays on for the readers that allocate early, but it must not undercut the limit.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, self._limits.photo_pixels)
        # Pillow releases the GIL. The count also bounds how many decoded photos are in memory at once.
        self._threads = ThreadPoolExecutor(min(config.max_batch_size, os.cpu_count() or 1))

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        started = [self._start(request.tensors[INPUT].ravel()) for request in requests]
        answers: list[Answer] = []
        for outputs, jobs in started:
            errors = [error for job in jobs if isinstance(error := job.exception(), Exception)]
            answers.append(errors[0] if errors else outputs)
        return answers

    def _start(self, photos: np.ndarray) -> tuple[dict[str, np.ndarray], list[Future[None]]]:
        outputs = {name: np.empty((len(photos), size), np.float32) for name, size in GEOMETRY_OUTPUTS.items()}
        outputs[CANVAS_OUTPUT] = np.empty((len(photos), *self._canvas.shape), self._canvas.dtype)
        names = [INPUT] if len(photos) == 1 else [f"{INPUT}[{row}]" for row in range(len(photos))]
        jobs = [self._threads.submit(self._fill_row, outputs, row, name, photos[row]) for row, name in enumerate(names)]
        return outputs, jobs

    def _fill_row(self, outputs: dict[str, np.ndarray], row: int, name: str, encoded: bytes) -> None:
        self._limits.check_bytes(name, len(encoded))
        header = open_photo(io.BytesIO(encoded), name)
        self._limits.check_pixels(name, *header.size)
        photo = decode_photo(header, name)
        placement = self._canvas.paint(photo, outputs[CANVAS_OUTPUT][row])
        outputs["im_shape"][row] = placement.height, placement.width
        outputs["output_transform"][row] = self._canvas.transform_to_photo(*photo.size)
        outputs["output_size"][row] = photo.height, photo.width


def _read_canvas(config: ModelConfig) -> Canvas:
    if list(config.inputs) != [INPUT] or config.inputs[INPUT][:2] != ("TYPE_STRING", (1,)):
        raise ValueError(f"expected one input, '{INPUT}', of TYPE_STRING and dims [1], got {dict(config.inputs)}")
    for name, output in config.outputs.items():
        if name != CANVAS_OUTPUT and output[:2] != ("TYPE_FP32", (GEOMETRY_OUTPUTS.get(name),)):
            known = ", ".join(f"{each} [{size}]" for each, size in GEOMETRY_OUTPUTS.items())
            raise ValueError(f"output '{name}': expected '{CANVAS_OUTPUT}', or one of {known} of TYPE_FP32")

    kinds = typing.get_type_hints(Canvas)
    values = {field.name: config.parameter(field.name, kinds[field.name], field.default) for field in _PARAMETERS}
    data_type, dims, _ = config.outputs.get(CANVAS_OUTPUT, (None, (), False))
    channels, sizes = (dims[2:], dims[:2]) if values["channels_last"] else (dims[:1], dims[1:])
    if data_type not in _CANVAS_DTYPES or channels != (3,) or len(sizes) != 2:
        raise ValueError(
            f"output '{CANVAS_OUTPUT}': expected {' or '.join(_CANVAS_DTYPES)} with dims [3,H,W], "
            f"or [H,W,3] with channels_last, got {data_type} {list(dims)}"
        )
    return Canvas(height=sizes[0], width=sizes[1], dtype=_CANVAS_DTYPES[data_type], **values)
