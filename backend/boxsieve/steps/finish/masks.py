"""Kept detections' masks from prototypes and coefficients, as run lengths at the photo's size."""

from collections.abc import Iterable, Mapping

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError
from boxsieve.photos.run_lengths import encode_edges
from boxsieve.steps.finish.base import (
    BOXES,
    COUNT,
    SIZE,
    TRANSFORM,
    Arrays,
    FinishingStep,
    expect_positive,
    expect_type,
)
from boxsieve.steps.finish.mask_edges import CpuTracer, GpuTrace
from boxsieve.steps.finish.mask_taps import photo_taps
from boxsieve.steps.limits import MaskLimits, read_limits
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Request, Resources
from boxsieve.steps.tensors import FP16, FP32, INT32

PROTOTYPES, COEFFICIENTS, MASKS = "prototypes", "coefficients", "detection_masks"
_TRACED = {PROTOTYPES: [FP32, FP16], COEFFICIENTS: [FP32], BOXES: [FP32], COUNT: [INT32]}
_SHAPES: dict[str, tuple[int | str, ...]] = {
    PROTOTYPES: ("E", "H", "W"),
    COEFFICIENTS: ("M", "E"),
    BOXES: ("M", 4),
    COUNT: (1,),
    TRANSFORM: (4,),
    SIZE: (2,),
}
_LONGEST_SIDE, _MOST_PIXELS = 2**20, 2**32 - 1  # the taps grow with a side, and COCO's runs have 32 bits
_TRACES = "traces"  # a `GpuTrace` for each image, in place of the prototypes
_PADDING = {"detection_indices": -1}


class MasksStep(FinishingStep):
    """Masks are traced where the prototypes lie. Any other output is the input of its name, after `drop_empty`."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        passed_on = {name: ("M", *_free(name, each.dims[1:])) for name, each in config.outputs.items() if name != MASKS}
        inputs = passed_on | _SHAPES
        super().__init__(config, resources, inputs, {MASKS: ("M",)} | inputs)
        if MASKS in config.outputs:
            expect_type("output", MASKS, config.outputs, "TYPE_STRING")
        for name, data_types in _TRACED.items():
            expect_type("input", name, config.inputs, *data_types)
        # The canvas's width and height, in the units of the network's boxes.
        # Where each photo has its own canvas, `cell_extent` gives those of one cell of the prototypes instead.
        self._is_per_cell = "cell_extent" in config.parameters
        extent = "cell_extent" if self._is_per_cell else "canvas_extent"
        self._extent = config.parameter(extent, tuple[float, float])
        expect_positive(extent, *self._extent)
        self._drops_empty = config.parameter("drop_empty", bool, False)
        self._limits, self._tracer = read_limits(config, MaskLimits), CpuTracer()

    def before_wait(self, request: Request) -> Mapping[str, Array]:
        gpu, given = self._gpu, request.tensors
        if missing := {SIZE, TRANSFORM} - given.keys():
            raise BadValueError(min(missing), "expected this input, since masks have a photo's size")
        arrays = [gpu.packed(given[name]) if gpu else given[name] for name in _TRACED]
        _check_traced(*arrays)
        if gpu is None or isinstance(given[PROTOTYPES], np.ndarray):
            return given
        sizes, transforms = (  # a pipeline leaves these on the host, so this does not wait
            x if isinstance(x, np.ndarray) else gpu.space.to_numpy(gpu.space.adopt(gpu.local(x)))
            for x in (given[SIZE], given[TRANSFORM])
        )
        self._check_shapes({TRANSFORM: transforms, SIZE: sizes, **dict(zip(_TRACED, arrays, strict=True))})
        traces = [
            GpuTrace(gpu, arrays, image, self._taps(*geometry, arrays[0].shape))
            for image, geometry in enumerate(zip(sizes, transforms, strict=True))
        ]
        passed_on = {name: given[name] for name in given if name in (COUNT, BOXES, *self._outputs)}
        return {**passed_on, SIZE: sizes, _TRACES: np.array(traces, object)}

    def finish(self, count: int, tensors: Mapping[str, Array], outputs: Arrays) -> None:
        if _TRACES in tensors:
            edges = tensors[_TRACES].edges(count, self._limits.check_runs)
        else:
            arrays = tensors[PROTOTYPES], tensors[COEFFICIENTS][:count], tensors[BOXES][:count]
            taps = self._taps(tensors[SIZE], tensors[TRANSFORM], tensors[PROTOTYPES].shape)
            edges = self._tracer.edges(arrays, taps, self._limits.check_runs)
        self._write(edges, tensors, outputs)

    def _taps(self, size: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
        (height, width), (scale, offset) = photo_size(size), np.split(transform.astype(float), 2)
        if not (np.isfinite(transform).all() and (scale > 0).all()):
            raise BadValueError(TRANSFORM, f"expected finite numbers and positive scales, got {transform.tolist()}")
        cells = shape[-1], shape[-2]
        canvas = np.multiply(self._extent, cells if self._is_per_cell else 1)
        start, length = (tuple(each / scale / canvas) for each in (-offset, np.array([width, height])))
        return photo_taps((width, height), start, length, cells)

    def _write(self, edges: Iterable[np.ndarray], tensors: Arrays, outputs: Arrays) -> None:
        height, width = map(int, tensors[SIZE])
        masks = {
            row: encode_edges(each, height * width)
            for row, each in enumerate(edges)
            if each.size or not self._drops_empty
        }
        for name, output in outputs.items():
            if name == COUNT:
                output[...] = len(masks)
            elif name == MASKS:
                output[: len(masks)] = list(masks.values())
            else:
                output[: len(masks)], output[len(masks) :] = tensors[name][list(masks)], _PADDING.get(name, 0)


def _free(tensor: str, dims: tuple[int, ...]) -> list[int | str]:
    return [f"{tensor}[{axis}]" if size == -1 else size for axis, size in enumerate(dims, 1)]


def photo_size(size: np.ndarray) -> tuple[int, int]:
    height, width = size.tolist()
    if not (1 <= height <= _LONGEST_SIDE and 1 <= width <= _LONGEST_SIDE and height * width <= _MOST_PIXELS):
        raise BadValueError(
            SIZE,
            f"masks need a photo with sides of 1 to {_LONGEST_SIDE:,} and at most {_MOST_PIXELS:,} pixels, "
            f"got {width:.0f} x {height:.0f}",
        )
    return int(height), int(width)


def _check_traced(prototypes: Array, coefficients: Array, boxes: Array, counts: Array) -> None:
    """The tracers check no index."""
    images, *cells = prototypes.shape
    if len(cells) != 3 or 0 in cells:
        raise BadValueError(PROTOTYPES, f"expected shape [N,E,H,W] with no empty axis, got {list(prototypes.shape)}")
    rows = max(boxes.shape[1], 1)
    wanted = {COEFFICIENTS: (images, rows, cells[0]), BOXES: (images, rows, 4), COUNT: (images, 1)}
    for (name, shape), array in zip(wanted.items(), (coefficients, boxes, counts), strict=True):
        if tuple(array.shape) != shape:
            raise BadValueError(name, f"expected shape {list(shape)}, got {list(array.shape)}")
