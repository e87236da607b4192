"""From a canvas's uint8 pixels to the network's values, on the side where the network runs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.cuda.schedule import normalize_launch
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.instance_gpu import InstanceGpu


class Pixels(NamedTuple):
    """The photos of one request."""

    rgb: np.ndarray  # [N,H,W,3] uint8, read only within the placements
    placements: np.ndarray  # [N,4] int32, within the canvas


class Normalizer:
    """Both sides look values up in one table, so they give the same bits."""

    def __init__(self, canvas: Canvas, gpu: InstanceGpu | None) -> None:
        self._canvas, self._gpu, table = canvas, gpu, canvas.value_table()
        self._bits = table.view(f"u{table.itemsize}")
        self._is_bgr = canvas.channel_order == "bgr"
        if gpu is None:
            from boxsieve.cpu.normalize import compile_normalize

            self._on_cpu = compile_normalize(self._bits.dtype, canvas.channels_last)
        else:
            self._table_owner, self._table_address = gpu.device.store(table.view(np.uint8).ravel())

    def normalize(self, batch: Sequence[Pixels]) -> list[Array]:
        """On a GPU the results lie end to end, so that a plan takes them as one batch without a copy."""
        return self._normalize_on_gpu(self._gpu, batch) if self._gpu else list(map(self._normalize_on_cpu, batch))

    def _normalize_on_cpu(self, pixels: Pixels) -> np.ndarray:
        images = np.empty((len(pixels.rgb), *self._canvas.shape), self._bits.dtype)
        for rgb, placement, image in zip(pixels.rgb, pixels.placements.tolist(), images, strict=True):
            self._on_cpu(np.ascontiguousarray(rgb), self._bits, *placement, self._is_bgr, image)
        return images.view(self._canvas.dtype)

    def _normalize_on_gpu(self, gpu: InstanceGpu, batch: Sequence[Pixels]) -> list[Array]:
        canvas, item_size = self._canvas, self._bits.itemsize
        bounds = [0, *itertools.accumulate(len(pixels.rgb) for pixels in batch)]
        images, target = gpu.device.new_array((bounds[-1], *canvas.shape), np.dtype(canvas.dtype))
        for pixels in batch:
            for rgb, placement in zip(pixels.rgb, pixels.placements.tolist(), strict=True):
                _, top, _, height = placement
                rows, source = gpu.join([gpu.packed(rgb[top : top + height])])
                addresses, form = (source, self._table_address, target), (item_size, canvas.channels_last, self._is_bgr)
                gpu.device.launch([normalize_launch(addresses, canvas.width, canvas.height, placement, form)], rows)
                target += rgb.size * item_size
        return [images[start:stop] for start, stop in itertools.pairwise(bounds)]
