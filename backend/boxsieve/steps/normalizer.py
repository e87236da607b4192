"""From scaled photos' uint8 pixels to a canvas of the network's values, on the side where the network runs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.cuda.schedule import PLACED_PHOTO, normalize_launch
from boxsieve.steps.canvas import Canvas, CanvasPlacement
from boxsieve.steps.instance_gpu import InstanceGpu, packed_starts


class ScaledPhoto(NamedTuple):
    pixels: np.ndarray  # [height,width,4] uint8, in C order: red, green, blue and a spare byte
    placement: CanvasPlacement  # of that size, and within the canvas


class Normalizer:
    """Both sides give the values of one table, so they give the same bits."""

    def __init__(self, canvas: Canvas, gpu: InstanceGpu | None) -> None:
        self.canvas, self._gpu, table = canvas, gpu, canvas.value_table()
        self._value_bytes, self._is_bgr = table.itemsize, canvas.channel_order == "bgr"
        if gpu is None:
            from boxsieve.cpu.normalize import CpuNormalizer

            interleaved = canvas.channels_last and canvas.channels > 1
            self._on_cpu = CpuNormalizer(table, canvas.value_lines(), interleaved, self._is_bgr)
        else:
            self._table_owner, self._table_address = gpu.device.store(table.view(np.uint8).ravel())

    def normalize(self, batch: Sequence[Sequence[ScaledPhoto]]) -> list[Array]:
        """Return each request's images. On a GPU they lie end to end, so that a plan takes them without a copy."""
        if self._gpu is None:
            return list(map(self._normalize_on_cpu, batch))
        alike = itertools.groupby(batch, self._size_of)
        return [images for size, group in alike for images in self._normalize_on_gpu(self._gpu, [*group], size)]

    def _size_of(self, photos: Sequence[ScaledPhoto]) -> tuple[int, int]:
        return self.canvas.size_around([photo.placement for photo in photos])

    def _normalize_on_cpu(self, photos: Sequence[ScaledPhoto]) -> np.ndarray:
        width, height = self._size_of(photos)
        images = np.empty((len(photos), *self.canvas.shape_at(width, height)), self.canvas.dtype)
        for (pixels, placement), image in zip(photos, images, strict=True):
            planes = image if self.canvas.channels > 1 else image.reshape(1, height, width)
            self._on_cpu.paint(pixels, placement.left, placement.top, planes)
        return images

    def _normalize_on_gpu(
        self, gpu: InstanceGpu, batch: Sequence[Sequence[ScaledPhoto]], size: tuple[int, int]
    ) -> list[Array]:
        canvas, bounds = self.canvas, [0, *itertools.accumulate(map(len, batch))]
        shape, form = canvas.shape_at(*size), (self._value_bytes, canvas.channels_last, self._is_bgr, canvas.channels)
        photos = list(itertools.chain(*batch))
        starts = packed_starts([len(photos) * PLACED_PHOTO.size, *(each.pixels.nbytes for each in photos)])
        places = b"".join(PLACED_PHOTO.pack(x, *each.placement) for x, each in zip(starts[1:], photos, strict=False))
        sent = gpu.send_all([np.frombuffer(places, np.uint8), *(each.pixels for each in photos)])
        images, target = gpu.device.new_array((len(photos), *shape), np.dtype(canvas.dtype))
        addresses = sent[0].strided.address, self._table_address, target
        gpu.device.launch([normalize_launch(addresses, len(photos), *size, form)], sent)
        return [images[start:stop] for start, stop in itertools.pairwise(bounds)]
