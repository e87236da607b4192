"""A request of several photos, where each runs at its own size and no answer may depend on another photo.

The model takes such a request apart, and joins the answers. A tensor whose sizes differ is then padded with zeros.
So between an ensemble's steps, a tensor `X` of free sizes travels with `X_dims`: the sizes of each photo's part.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from boxsieve.core.errors import BadValueError, RefusalError
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Answer, Request, attempt, in_order

PHOTO_BY_PHOTO, DIMS = "photo_by_photo", "_dims"


class PhotoByPhoto:
    """It works on host arrays, around a whole model. Photos of one size still meet again in a plan's batch."""

    def __init__(self, config: ModelConfig) -> None:
        self._sized_inputs, self._sized_outputs = (
            [name for name in tensors if name + DIMS in tensors] for tensors in (config.inputs, config.outputs)
        )
        self.step_config = replace(
            config,
            parameters={name: text for name, text in config.parameters.items() if name != PHOTO_BY_PHOTO},
            inputs={name: each for name, each in config.inputs.items() if not _is_dims(name, self._sized_inputs)},
            outputs={name: each for name, each in config.outputs.items() if not _is_dims(name, self._sized_outputs)},
        )

    def execute(self, run: Callable[[Sequence[Request]], list[Answer]], requests: Sequence[Request]) -> list[Answer]:
        parts, answers = attempt(self._apart, requests)
        results = iter(run(list(itertools.chain(*parts.values()))) if parts else ())
        for index, own in parts.items():
            answers[index] = self._joined(list(itertools.islice(results, len(own))), requests[index])
        return in_order(answers)

    def _apart(self, request: Request) -> list[Request]:
        tensors, wanted = dict(request.tensors), request.wanted_outputs
        dims = {name: tensors.pop(name + DIMS) for name in self._sized_inputs if name + DIMS in tensors}
        if wanted is not None:
            wanted = {name.removesuffix(DIMS) if _is_dims(name, self._sized_outputs) else name for name in wanted}
        first = next(iter(tensors.values()), np.empty(0))
        if len(first) < 2 or not (dims or first.dtype == object):  # a tensor model's images have one size
            return [Request(tensors, request.parameters, wanted)]
        return [
            Request({name: _part(name, x, row, dims) for name, x in tensors.items()}, request.parameters, wanted)
            for row in range(len(first))
        ]

    def _joined(self, answers: Sequence[Answer], request: Request) -> Answer:
        parts = []
        for row, answer in enumerate(answers):
            if isinstance(answer, RefusalError) and answer.argument in request.tensors and len(answers) > 1:
                return type(answer)(f"{answer.argument}[{row}]", answer.reason)
            if isinstance(answer, Exception):
                return answer
            sized = (name for name in self._sized_outputs if name in answer)
            dims = {name + DIMS: np.array([answer[name].shape[1:]] * len(answer[name]), np.int32) for name in sized}
            parts.append({name: array for name, array in {**answer, **dims}.items() if request.wants(name)})
        return parts[0] if len(parts) == 1 else {name: _padded([part[name] for part in parts]) for name in parts[0]}


def _is_dims(name: str, sized: Sequence[str]) -> bool:
    return name.endswith(DIMS) and name.removesuffix(DIMS) in sized


def _part(name: str, array: np.ndarray, row: int, dims: Mapping[str, np.ndarray]) -> np.ndarray:
    sizes = dims[name][row].tolist() if name in dims else array.shape[1:]
    part = array[row : row + 1, *map(slice, sizes)]
    if part.shape != (1, *sizes):
        raise BadValueError(name + DIMS, f"expected sizes from 0 to {list(array.shape[1:])}, got {list(sizes)}")
    return np.ascontiguousarray(part)


def _padded(parts: Sequence[np.ndarray]) -> np.ndarray:
    whole = np.zeros((len(parts), *np.max([part.shape for part in parts], axis=0)[1:]), parts[0].dtype)
    for row, part in enumerate(parts):
        whole[row : row + 1, *map(slice, part.shape[1:])] = part
    return whole
