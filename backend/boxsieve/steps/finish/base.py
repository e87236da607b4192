"""What the finishing steps share: they work on kept detections, after the batch's one wait for the GPU."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError, ConfigError, RefusalError
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.step import Answer, HostStep, Request, Resources, attempt, in_order
from boxsieve.steps.tensors import FP16, FP32, INT32

COUNT, BOXES = "num_detections", "detection_boxes"
TRANSFORM, SIZE = "output_transform", "output_size"  # as the operators take them; a tensor model has neither
FLOATS = FP32, FP16, "TYPE_FP64"

Arrays = Mapping[str, np.ndarray]
# Shapes without the batch axis. A letter is one size wherever it stands, and M counts the detections' rows.
Patterns = Mapping[str, tuple[int | str, ...]]


class FinishingStep(HostStep):
    """It holds its shapes against the config at load and against each request, and finishes an image at a time."""

    def __init__(self, config: ModelConfig, resources: Resources, inputs: Patterns, outputs: Patterns) -> None:
        """`inputs` are those that it needs beside the count and the boxes, and `outputs` those that it can write."""
        self._gpu, self._outputs = resources.gpu, config.outputs
        needed = {COUNT: (1,), BOXES: ("M", "D"), **inputs}
        self._patterns = {TRANSFORM: (4,), SIZE: (2,), **needed}
        for name in needed:
            if name not in config.inputs or (config.inputs[name].optional and name not in (TRANSFORM, SIZE)):
                raise ConfigError(f"input '{name}': expected it in the config, and not optional")
        expect_type("input", COUNT, config.inputs, INT32, "TYPE_INT64")
        for name, output in config.outputs.items():
            if name not in outputs:
                raise ConfigError(f"unknown output '{name}': expected one of {', '.join(outputs)}")
            if name not in config.inputs and -1 in output.dims[1:]:
                raise ConfigError(f"output '{name}': expected fixed sizes for each detection, got {output}")
        try:
            self._sizes = _bind_sizes(self._patterns, {name: each.dims for name, each in config.inputs.items()}, {})
            self._sizes = _bind_sizes(outputs, {name: each.dims for name, each in config.outputs.items()}, self._sizes)
        except RefusalError as refusal:
            raise ConfigError(f"tensor '{refusal.argument}': {refusal.reason}") from None

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        answers, failed = attempt(self._answer, requests)
        return in_order({**answers, **failed})

    @abstractmethod
    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        """Write one image's `outputs`, which start empty. Neither they nor `tensors` have the batch axis."""

    def _answer(self, request: Request) -> Arrays:
        tensors = request.tensors
        self._check_shapes(tensors)
        outputs = self._empty_outputs(tensors)
        for image in range(len(tensors[BOXES])):
            self.finish(_count_of(tensors, image), _of_image(tensors, image), _of_image(outputs, image))
        return outputs

    def _check_shapes(self, tensors: Mapping[str, Array]) -> None:
        _bind_sizes(self._patterns, {name: tuple(array.shape[1:]) for name, array in tensors.items()}, self._sizes)

    def _empty_outputs(self, tensors: Arrays) -> Arrays:
        """A free size is that of the input of the same name, or else the number of rows."""
        outputs = {}
        for name, output in self._outputs.items():
            like = tensors.get(name, tensors[BOXES]).shape
            shape = [like[axis] if size == -1 else size for axis, size in enumerate((-1, *output.dims))]
            outputs[name] = np.full(shape, b"" if output.dtype == object else 0, output.dtype)
        return outputs


def expect_type(side: str, name: str, tensors: Mapping[str, TensorConfig], *data_types: str) -> None:
    given = tensors[name].data_type if name in tensors else "none"
    if given not in data_types:
        raise ConfigError(f"{side} '{name}': expected {' or '.join(data_types)}, got {given}")


def expect_positive(parameter: str, *values: float) -> None:
    for value in values:
        if not 0 < value < np.inf:
            raise ConfigError(f"parameter '{parameter}': expected a finite number above 0, got {value}")


def _count_of(tensors: Arrays, image: int) -> int:
    count, rows = tensors[COUNT][image].item(), tensors[BOXES].shape[1]
    if not 0 <= count <= rows:
        raise BadValueError(COUNT, f"expected 0 to {rows}, got {count}")
    return count


def _of_image(tensors: Arrays, image: int) -> Arrays:
    return {name: array[image] for name, array in tensors.items()}


def _bind_sizes(patterns: Patterns, shapes: Mapping[str, tuple[int, ...]], known: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes of the letters, beside the `known` ones. In a shape, -1 stands for any size."""
    sizes = dict(known)
    for name, shape in shapes.items():
        if name not in patterns:
            continue
        wanted = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in patterns[name]]
        if len(shape) != len(wanted) or not all(map(_fits, shape, wanted)):
            form = ", ".join(map(str, wanted))
            raise BadValueError(name, f"expected shape [{form}] for each image, got {list(shape)}")
        sizes |= {axis: size for axis, size in zip(wanted, shape, strict=True) if isinstance(axis, str) and size != -1}
    return sizes


def _fits(size: int, wanted: int | str) -> bool:
    return (size != 0 or wanted == "M") if isinstance(wanted, str) else size in (-1, wanted)
