"""The first step of a pipeline: from encoded photos to a network's input, and the way back for its boxes."""

import functools
import io
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from boxsieve.core.errors import ConfigError
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.reading import decode_photo, open_photo
from boxsieve.photos.scaling import SCALERS
from boxsieve.steps.base64_photos import decode_base64, refuse_base64, wants_base64
from boxsieve.steps.canvas_config import IMAGES, read_canvas
from boxsieve.steps.further_inputs import FURTHER_INPUTS, further_input
from boxsieve.steps.limits import read_limits
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.normalizer import Normalizer, ScaledPhoto
from boxsieve.steps.pixel_tensors import PIXEL_TENSORS, to_tensors
from boxsieve.steps.step import Answer, Request, Resources, in_order, together_or_apart

INPUT = "image"
_ONE_PHOTO = ("TYPE_STRING", (1,)), ("TYPE_STRING", ())  # the second is reshaped to a scalar
# Per photo: its height and width on the canvas; scale x, y and offset x, y; its own height and width.
GEOMETRY_OUTPUTS = {
    name: TensorConfig("TYPE_FP32", (size,))
    for name, size in {"im_shape": 2, "output_transform": 4, "output_size": 2}.items()
}


class _Photo(NamedTuple):
    scaled: ScaledPhoto
    size: tuple[int, int]  # its own width and height


class PreprocessStep:
    """Photos are decoded and scaled on the host. On a GPU instance their pixels become `images` on the GPU."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._canvas, self._limits = read_canvas(config), read_limits(config, PhotoLimits)
        _check_tensors(config, GEOMETRY_OUTPUTS | PIXEL_TENSORS)
        self._further = {
            name: each
            for name, each in config.outputs.items()
            if name in FURTHER_INPUTS and each != GEOMETRY_OUTPUTS.get(name)
        }
        self._pixel_outputs = PIXEL_TENSORS.keys() & config.outputs.keys()
        self._scaler, self._normalizer = SCALERS[self._canvas.filter](), Normalizer(self._canvas, resources.gpu)
        # Pillow's own guard stays on for the readers that allocate early, but it must not undercut the limit.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, self._limits.photo_pixels)
        # Decoding releases the GIL. The count also bounds how many decoded photos are in memory at once.
        self._threads = ThreadPoolExecutor(min(config.max_batch_size, len(os.sched_getaffinity(0))))

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        photos, answers = self._read_all(requests)
        if work := [(requests[index], each) for index, each in photos.items()]:
            answers.update(zip(photos, together_or_apart(self._answer, work), strict=True))
        return in_order(answers)

    def _read_all(self, requests: Sequence[Request]) -> tuple[dict[int, list[_Photo]], dict[int, Answer]]:
        jobs: list[tuple[int, Callable[[], _Photo]]] = []
        for index, request in enumerate(requests):
            files = request.tensors[INPUT].ravel()
            for row, encoded in enumerate(files):
                name = INPUT if len(files) == 1 else f"{INPUT}[{row}]"
                jobs.append((index, functools.partial(self._read, name, encoded, request.parameters)))
        if len(jobs) > 1:  # a lone photo is not worth waking a thread
            jobs = [(index, self._threads.submit(job).result) for index, job in jobs]
        photos: dict[int, list[_Photo]] = {index: [] for index in range(len(requests))}
        failed: dict[int, Answer] = {}
        for index, finish in jobs:
            try:
                photos[index].append(finish())
            except Exception as error:
                failed.setdefault(index, error)
        return {index: each for index, each in photos.items() if index not in failed}, failed

    def _read(self, name: str, encoded: bytes, parameters: Mapping[str, Any]) -> _Photo:
        if wants_base64(parameters):
            encoded = decode_base64(encoded, name, self._limits)
        else:
            refuse_base64(encoded, name)
        self._limits.check_bytes(name, len(encoded))
        header = open_photo(io.BytesIO(encoded), name)
        self._limits.check_pixels(name, *header.size)
        photo = _in_grey(header, name) if self._canvas.channels == 1 else decode_photo(header, name)
        placement = self._canvas.place(*photo.size)
        return _Photo(ScaledPhoto(self._scaler.scale(photo, placement.width, placement.height), placement), photo.size)

    def _answer(self, work: Sequence[tuple[Request, list[_Photo]]]) -> list[Answer]:
        wanting_images = [[each.scaled for each in photos] for request, photos in work if request.wants(IMAGES)]
        images = iter(self._normalizer.normalize(wanting_images) if wanting_images else ())
        answers: list[Answer] = []
        for request, photos in work:
            outputs = self._geometry(photos)
            for name, tensor in self._further.items():
                if request.wants(name):
                    sizes = [each.size for each in photos]
                    outputs[name] = further_input(name, tensor.dtype, tensor.dims, self._canvas, sizes)
            if request.wants(IMAGES):
                outputs[IMAGES] = next(images)
            if any(map(request.wants, self._pixel_outputs)):
                outputs |= to_tensors([each.scaled for each in photos], self._canvas)
            answers.append(outputs)
        return answers

    def _geometry(self, photos: Sequence[_Photo]) -> dict[str, np.ndarray]:
        rows = {
            "im_shape": [each.scaled.pixels.shape[:2] for each in photos],
            "output_transform": [self._canvas.transform_to_photo(*each.size) for each in photos],
            "output_size": [each.size[::-1] for each in photos],
        }
        return {name: np.array(values, np.float32) for name, values in rows.items()}


def _in_grey(header: Image.Image, name: str) -> Image.Image:
    """As OpenCV reads grey, which for a JPEG is its own luma. The scalers take three equal channels."""
    header.draft("L", None)
    return decode_photo(header, name).convert("L").convert("RGB")


def _check_tensors(config: ModelConfig, outputs: dict[str, TensorConfig]) -> None:
    if list(config.inputs) != [INPUT] or config.inputs[INPUT][:2] not in _ONE_PHOTO:
        raise ConfigError(f"expected one input, '{INPUT}', of TYPE_STRING and dims [1], got {dict(config.inputs)}")
    for name, output in config.outputs.items():
        if name in FURTHER_INPUTS:
            if output.data_type == "TYPE_STRING" or not FURTHER_INPUTS[name].takes(output.dims):
                raise ConfigError(f"output '{name}': expected numbers {FURTHER_INPUTS[name].form}, got {output}")
        elif name != IMAGES and output != outputs.get(name):
            known = ", ".join([*(f"{each} {tensor}" for each, tensor in outputs.items()), *FURTHER_INPUTS])
            raise ConfigError(f"output '{name}': expected '{IMAGES}', or one of {known}")
