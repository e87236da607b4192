"""The first step of a pipeline: from encoded photos to a network's input, and the way back for its boxes."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from boxsieve.steps.canvas_config import IMAGES, PIXELS, PLACEMENT, pixel_tensors, read_canvas
from boxsieve.steps.limits import PhotoLimits
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.normalizer import Normalizer, Pixels
from boxsieve.steps.photos import decode_photo, open_photo
from boxsieve.steps.scaling import SCALERS
from boxsieve.steps.step import Answer, Request, Resources, in_order, together_or_apart

INPUT = "image"
# Per photo: its height and width on the canvas; scale x, y and offset x, y; its own height and width.
GEOMETRY_OUTPUTS = {
    name: TensorConfig("TYPE_FP32", (size,))
    for name, size in {"im_shape": 2, "output_transform": 4, "output_size": 2}.items()
}

Outputs = dict[str, np.ndarray]


class PreprocessStep:
    """Photos are decoded and scaled on the host. On a GPU instance their pixels become `images` on the GPU."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._canvas, self._limits = read_canvas(config), PhotoLimits.from_config(config)
        tensors = GEOMETRY_OUTPUTS | pixel_tensors(self._canvas)
        _check_tensors(config, tensors)
        self._forms = {name: (tensor.dims, tensor.dtype) for name, tensor in tensors.items()}
        self._scaler, self._normalizer = SCALERS[self._canvas.filter](), Normalizer(self._canvas, resources.gpu)
        # Pillow's own guard stays on for the readers that allocate early, but it must not undercut the limit.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, self._limits.photo_pixels)
        # Decoding releases the GIL. The count also bounds how many decoded photos are in memory at once.
        self._threads = ThreadPoolExecutor(min(config.max_batch_size, len(os.sched_getaffinity(0))))

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        painted, answers = self._paint_all(requests)
        answers |= painted
        if places := [index for index in painted if requests[index].wants(IMAGES)]:
            batch = [painted[index] for index in places]
            answers.update(zip(places, together_or_apart(self._with_images, batch), strict=True))
        return in_order(answers)

    def _paint_all(self, requests: Sequence[Request]) -> tuple[dict[int, Outputs], dict[int, Answer]]:
        painted: dict[int, Outputs] = {}
        jobs: list[tuple[int, Callable[[], None]]] = []
        for index, request in enumerate(requests):
            photos = request.tensors[INPUT].ravel()
            painted[index] = {
                name: np.zeros((len(photos), *dims), dtype) for name, (dims, dtype) in self._forms.items()
            }
            for row, encoded in enumerate(photos):
                name = INPUT if len(photos) == 1 else f"{INPUT}[{row}]"
                jobs.append((index, functools.partial(self._paint, painted[index], row, name, encoded)))
        if len(jobs) > 1:  # a lone photo is not worth waking a thread
            jobs = [(index, self._threads.submit(job).result) for index, job in jobs]
        failed: dict[int, Answer] = {}
        for index, finish in jobs:
            try:
                finish()
            except Exception as error:
                failed.setdefault(index, error)
        return {index: outputs for index, outputs in painted.items() if index not in failed}, failed

    def _paint(self, outputs: Outputs, row: int, name: str, encoded: bytes) -> None:
        self._limits.check_bytes(name, len(encoded))
        header = open_photo(io.BytesIO(encoded), name)
        self._limits.check_pixels(name, *header.size)
        photo = decode_photo(header, name)
        left, top, width, height = outputs[PLACEMENT][row] = self._canvas.place(*photo.size)
        self._scaler.scale(photo, outputs[PIXELS][row, top : top + height, left : left + width])
        outputs["im_shape"][row] = height, width
        outputs["output_transform"][row] = self._canvas.transform_to_photo(*photo.size)
        outputs["output_size"][row] = photo.height, photo.width

    def _with_images(self, batch: Sequence[Outputs]) -> list[Answer]:
        images = self._normalizer.normalize([Pixels(outputs[PIXELS], outputs[PLACEMENT]) for outputs in batch])
        return [outputs | {IMAGES: each} for outputs, each in zip(batch, images, strict=True)]


def _check_tensors(config: ModelConfig, outputs: dict[str, TensorConfig]) -> None:
    if list(config.inputs) != [INPUT] or config.inputs[INPUT][:2] != ("TYPE_STRING", (1,)):
        raise ValueError(f"expected one input, '{INPUT}', of TYPE_STRING and dims [1], got {dict(config.inputs)}")
    for name, output in config.outputs.items():
        if name != IMAGES and output != outputs.get(name):
            known = ", ".join(f"{each} {tensor}" for each, tensor in outputs.items())
            raise ValueError(f"output '{name}': expected '{IMAGES}', or one of {known}")
