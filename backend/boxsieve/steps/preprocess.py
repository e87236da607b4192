"""The first step of a pipeline: from encoded photos to a network's input, and the way back for its boxes."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.ops.request_parameters import check_photo_parameters
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.scaling import SCALERS, pixels_of
from boxsieve.steps.canvas_config import IMAGES, read_canvas
from boxsieve.steps.encoded_photos import decoded
from boxsieve.steps.full_photos import FULL_PHOTO_TENSORS, FULL_PIXELS, KeptPhotos, full_photo_tensors, most_kept_pixels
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
    full: np.ndarray | None  # its own pixels, where they are kept for an attached network


class PreprocessStep:
    """Photos are decoded and scaled on the host. On a GPU instance their pixels become `images` on the GPU."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._canvas, self._limits = read_canvas(config), read_limits(config, PhotoLimits)
        _check_tensors(config, GEOMETRY_OUTPUTS | PIXEL_TENSORS | FULL_PHOTO_TENSORS)
        self._gives_full_photos = FULL_PIXELS in config.outputs
        most_kept = most_kept_pixels(config)
        self._most_kept_pixels = most_kept if self._canvas.channels > 1 else 0  # a grey photo has lost its colours
        self._further = {
            name: each
            for name, each in config.outputs.items()
            if name in FURTHER_INPUTS and each != GEOMETRY_OUTPUTS.get(name)
        }
        self._pixel_outputs = PIXEL_TENSORS.keys() & config.outputs.keys()
        self._scaler, self._normalizer = SCALERS[self._canvas.filter](), Normalizer(self._canvas, resources.gpu)
        self._clock, self._max_batch_size = resources.clock, config.max_batch_size
        # Decoding releases the GIL. The count also bounds how many decoded photos are in memory at once.
        self._threads = ThreadPoolExecutor(min(config.max_batch_size, usable_cores()))

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        photos, answers = self._read_all(requests)
        if work := [(requests[index], each) for index, each in photos.items()]:
            answers.update(zip(photos, together_or_apart(self._answer, work), strict=True))
        return in_order(answers)

    def _read_all(self, requests: Sequence[Request]) -> tuple[dict[int, list[_Photo]], dict[int, Answer]]:
        jobs, kept = [], KeptPhotos(self._most_kept_pixels, self._max_batch_size)
        for index, request in enumerate(requests):
            files = request.tensors[INPUT].ravel()
            for row, sent in enumerate(files):
                jobs.append((index, INPUT if len(files) == 1 else f"{INPUT}[{row}]", sent, request.parameters))
        read_each = self._threads.map if len(jobs) > 1 else map  # a lone photo is not worth waking a thread
        photos: dict[int, list[_Photo]] = {index: [] for index in range(len(requests))}
        failed: dict[int, Answer] = {}
        for (index, *_), result in zip(jobs, read_each(lambda job: self._read(kept, *job[1:]), jobs), strict=True):
            if isinstance(result, Exception):
                failed.setdefault(index, result)
            else:
                photos[index].append(result)
        return {index: each for index, each in photos.items() if index not in failed}, failed

    def _read(self, kept: KeptPhotos, name: str, sent: bytes, parameters: Mapping[str, Any]) -> _Photo | Exception:
        try:
            check_photo_parameters(parameters)
            with (
                self._clock.stage("decoding"),
                decoded(sent, name, parameters, self._limits, grey=self._canvas.channels == 1) as photo,
                self._clock.stage("scaling"),
            ):
                placement = self._canvas.place(*photo.size)
                pixels = self._scaler.scale(photo, placement.width, placement.height)
                is_kept = kept.admit(photo.width * photo.height)
                return _Photo(ScaledPhoto(pixels, placement), photo.size, pixels_of(photo) if is_kept else None)
        except RefusalError as refusal:  # the frames behind it hold the decoder, and that the pixels
            refusal.__cause__ = refusal.__context__ = None
            return refusal.with_traceback(None)
        except Exception as error:
            return error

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
            if self._gives_full_photos:
                outputs |= full_photo_tensors([each.full for each in photos])
            answers.append(outputs)
        return answers

    def _geometry(self, photos: Sequence[_Photo]) -> dict[str, np.ndarray]:
        rows = {
            "im_shape": [each.scaled.pixels.shape[:2] for each in photos],
            "output_transform": [self._canvas.transform_to_photo(*each.size) for each in photos],
            "output_size": [each.size[::-1] for each in photos],
        }
        return {name: np.array(values, np.float32) for name, values in rows.items()}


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
