"""An attached network: it runs on the crop of each detection."""

import contextlib
import itertools
import math
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from boxsieve.core.errors import BadValueError, ConfigError, check_limit
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.scaling import SCALERS, pixels_of
from boxsieve.steps.canvas_config import IMAGES, read_canvas
from boxsieve.steps.encoded_photos import decoded
from boxsieve.steps.finish.base import BOXES, COUNT, FLOATS, expect_type
from boxsieve.steps.full_photos import FULL_PHOTO_TENSORS, FULL_PIXELS, FULL_SIZE, kept_photo
from boxsieve.steps.limits import OperatorLimits, read_limits
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.normalizer import Normalizer, ScaledPhoto
from boxsieve.steps.preprocess import INPUT
from boxsieve.steps.registry import build_step
from boxsieve.steps.step import Answer, HostStep, Request, Resources, together_or_apart

CLASSES = "detection_classes"
NETWORK = "network"  # its folder within the step's, and the start of its parameters' names
VALUES = "values"  # the network's output, [N,K]
CROP_INPUTS = INPUT, *FULL_PHOTO_TENSORS, COUNT, BOXES, CLASSES


class _Crop(NamedTuple):
    scaled: ScaledPhoto
    row: np.ndarray  # of the answer, which gets the network's values


class CropsStep(HostStep):
    """Its parameters under `crop.` describe the network's input, and those under `network.` are the network's own.

    A batch's crops run in pieces of `network_batch_size`, and only one piece is in memory.
    """

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        _check_tensors(config)
        ((self._output, output),) = config.outputs.items()
        self._width, self._runner, self._clock = output.dims[1], resources.runner, resources.clock
        self._classes = config.parameter("for_classes", tuple[int, ...] | None, None)
        self._margin = config.parameter("margin", float, 0.0)
        if not 0 <= self._margin < math.inf:
            raise ConfigError(f"parameter 'margin': expected 0 or more, got {self._margin}")
        self._piece_size = config.parameter("network_batch_size", int)
        if self._piece_size < 1:
            raise ConfigError(f"parameter 'network_batch_size': expected 1 or more, got {self._piece_size}")
        self._photo_limits = read_limits(config, PhotoLimits)
        self._most_values = config.parameter("limit_output_values", int, OperatorLimits().output_values)

        images = TensorConfig(config.parameter("crop.data_type", str), config.parameter("crop.dims", tuple[int, ...]))
        crop = config.of_step("crop", {}, {IMAGES: images})
        self._canvas = read_canvas(crop)
        crop.reject_unread_parameters()
        self._scaler, self._normalizer = SCALERS[self._canvas.filter](), Normalizer(self._canvas, resources.gpu)
        network = config.of_step(NETWORK, {IMAGES: images}, {VALUES: TensorConfig("TYPE_FP32", (self._width,))})
        network = replace(network, step=os.path.join(config.step, NETWORK), max_batch_size=self._piece_size)
        self._network = build_step(network, resources)

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        return together_or_apart(self._answer, requests) if requests else []

    def _answer(self, requests: Sequence[Request]) -> list[Answer]:
        outputs = list(map(self._zeros_for, requests))
        with contextlib.closing(self._crops(requests, outputs)) as crops:  # it may hold a huge photo's turn
            while piece := list(itertools.islice(crops, self._piece_size)):
                self._run(piece)
        return [{self._output: each} for each in outputs]

    def _zeros_for(self, request: Request) -> np.ndarray:
        counts, (images, rows, _) = request.tensors[COUNT], request.tensors[BOXES].shape
        if request.tensors[CLASSES].shape != (images, rows):
            raise BadValueError(CLASSES, f"expected {rows} for each image, as there are boxes")
        if counts.min() < 0 or counts.max() > rows:
            raise BadValueError(COUNT, f"expected 0 to {rows}, got {counts.ravel().tolist()}")
        check_limit(self._output, "an image has", rows * self._width, "values", "output_values", self._most_values)
        return np.zeros((images, rows, self._width), np.float32)

    def _crops(self, requests: Sequence[Request], outputs: Sequence[np.ndarray]) -> Generator[_Crop, None, None]:
        for request, output in zip(requests, outputs, strict=True):
            for image, values in enumerate(output):
                yield from self._crops_of_image(request, image, values)

    def _crops_of_image(self, request: Request, image: int, values: np.ndarray) -> Iterator[_Crop]:
        classes = request.tensors[CLASSES][image, : request.tensors[COUNT][image].item()].tolist()
        if rows := [row for row, each in enumerate(classes) if self._classes is None or each in self._classes]:
            with self._photo(request, image) as photo:
                for row in rows:
                    if (pixels := crop_of(photo, request.tensors[BOXES][image, row], self._margin)).size:
                        yield _Crop(self._scaled(pixels), values[row])

    @contextlib.contextmanager
    def _photo(self, request: Request, image: int) -> Iterator[np.ndarray]:
        photo = kept_photo(request.tensors[FULL_PIXELS][image], request.tensors[FULL_SIZE][image])
        with contextlib.ExitStack() as held:
            if photo is None:
                sent = request.tensors[INPUT][image].item()
                with self._clock.stage("decoding"):
                    photo = pixels_of(held.enter_context(decoded(sent, INPUT, request.parameters, self._photo_limits)))
            yield photo

    def _scaled(self, pixels: np.ndarray) -> ScaledPhoto:
        if self._canvas.channels == 1:
            pixels = pixels_of(Image.fromarray(pixels).convert("L").convert("RGB"))
        placement = self._canvas.place(pixels.shape[1], pixels.shape[0])
        return ScaledPhoto(self._scaler.scale_part(pixels, placement.width, placement.height), placement)

    def _run(self, piece: Sequence[_Crop]) -> None:
        (images,) = self._normalizer.normalize([[crop.scaled for crop in piece]])
        (answer,) = self._runner.run(self._network, [Request({IMAGES: images}, {})])
        if isinstance(answer, Exception):
            raise answer
        self._runner.wait([results := dict(answer)])
        for crop, values in zip(piece, results[VALUES], strict=True):
            crop.row[:] = values


def crop_of(photo: np.ndarray, box: np.ndarray, margin: float) -> np.ndarray:
    """The clipped box grows on each side by `margin` times its width or height, and then to whole pixels."""
    size = photo.shape[1], photo.shape[0]
    start, end = np.clip(np.nan_to_num(box.astype(float)).reshape(2, 2), 0, size)
    extra = margin * (end - start)
    left, top = np.floor(np.maximum(start - extra, 0)).astype(int)
    right, bottom = np.ceil(np.clip(end + extra, 0, size)).astype(int)
    return photo[top:bottom, left:right]


def _check_tensors(config: ModelConfig) -> None:
    if config.inputs.keys() != {*CROP_INPUTS} or any(each.optional for each in config.inputs.values()):
        raise ConfigError(f"expected the inputs {', '.join(CROP_INPUTS)}, none optional, got {dict(config.inputs)}")
    for name, tensor in (FULL_PHOTO_TENSORS | {INPUT: TensorConfig("TYPE_STRING", (1,))}).items():
        if config.inputs[name] != tensor:
            raise ConfigError(f"input '{name}': expected {tensor}, got {config.inputs[name]}")
    expect_type("input", BOXES, config.inputs, *FLOATS)
    rows, outputs = config.inputs[BOXES].dims[0], list(config.outputs.values())
    if config.inputs[BOXES].dims != (rows, 4):
        raise ConfigError(f"input '{BOXES}': expected four corners' coordinates in a row, got {config.inputs[BOXES]}")
    if [(each.data_type, each.dims[:-1]) for each in outputs] != [("TYPE_FP32", (rows,))] or outputs[0].dims[1] < 1:
        raise ConfigError(f"expected one output, of TYPE_FP32 and dims [{rows},K], got {dict(config.outputs)}")
