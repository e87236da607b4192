"""What the finishing steps share: they work on kept detections, after the batch's one wait for the GPU."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from boxsieve.core.engine import Array
from boxsieve.core.errors import BadValueError, ConfigError
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Answer, Request, Resources, attempt, in_order

COUNT, BOXES = "num_detections", "detection_boxes"
TRANSFORM, SIZE = "output_transform", "output_size"  # as the operators take them; a tensor model has neither

Arrays = Mapping[str, np.ndarray]


class FinishingStep(ABC):
    """Its outputs are host arrays, which are whole only once the request's deferred actions have run."""

    def __init__(self, config: ModelConfig, resources: Resources, inputs: Collection[str] = ()) -> None:
        """`inputs` are those that it needs beside the count and the boxes."""
        self._gpu, self._outputs = resources.gpu, config.outputs
        for name in (COUNT, BOXES, *inputs):
            if name not in config.inputs:
                raise ConfigError(f"input '{name}': expected it in the config")

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        queued, failed = attempt(self._queue, requests)
        return in_order({**queued, **failed})

    @abstractmethod
    def finish(self, count: int, tensors: Arrays, outputs: Arrays) -> None:
        """Write one image's `outputs`, which start empty. Neither they nor `tensors` have the batch axis."""

    def _queue(self, request: Request) -> Arrays:
        tensors = self._on_host(request.tensors)
        outputs = self._empty_outputs(tensors)
        for image in range(len(tensors[BOXES])):
            request.deferred.append(functools.partial(self._finish_image, image, tensors, outputs))
        return outputs

    def _finish_image(self, image: int, tensors: Arrays, outputs: Arrays) -> None:
        self.finish(count_of(tensors, image), of_image(tensors, image), of_image(outputs, image))

    def _on_host(self, tensors: Mapping[str, Array]) -> Arrays:
        return {name: self._gpu.fetch(array) if self._gpu else array for name, array in tensors.items()}

    def _empty_outputs(self, tensors: Arrays) -> Arrays:
        """A free size is that of the input of the same name, or else the number of rows."""
        outputs = {}
        for name, output in self._outputs.items():
            like = tensors.get(name, tensors[BOXES]).shape
            shape = [like[axis] if size == -1 else size for axis, size in enumerate((-1, *output.dims))]
            outputs[name] = np.full(shape, b"" if output.dtype == object else 0, output.dtype)
        return outputs


def count_of(tensors: Arrays, image: int) -> int:
    count, rows = tensors[COUNT][image].item(), tensors[BOXES].shape[1]
    if not 0 <= count <= rows:
        raise BadValueError(COUNT, f"expected 0 to {rows}, got {count}")
    return count


def of_image(tensors: Arrays, image: int) -> Arrays:
    return {name: array[image] for name, array in tensors.items()}
