"""Serving an operator: the requests of a batch become one engine call for each memory space."""

import contextlib
import fcntl
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxsieve.core.engine import Array, Space
from boxsieve.core.errors import BoxsieveError
from boxsieve.cpu.engine import CPU_ENGINE
from boxsieve.cpu.spaces import NUMPY
from boxsieve.ops.operator import Call, run_together
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.operator_model import OperatorModel
from boxsieve.steps.step import Answer, Request
from boxsieve.steps.totals import Totals


class OperatorStep:
    """A request runs where its tensors are: on the instance's GPU if any is on a GPU, and else on the CPU."""

    def __init__(self, config: ModelConfig, totals: Totals, warn: Callable[[str], None]) -> None:
        self._model, self._totals = OperatorModel(config), totals
        self._output_names, self._seconds = tuple(config.outputs), self._model.limit_seconds
        self._device_id, self._gpu = config.device_id, _assigned_gpu(config, warn)
        with _one_process_at_a_time():
            for space in filter(None, (NUMPY, self._gpu)):
                _run([self._model.sample_call(space)], Totals())

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        calls_by_space: dict[Space, dict[int, Call]] = {}
        for index, request in enumerate(requests):
            try:
                call = self._prepare(request)
            except Exception as error:
                answers[index] = error
            else:
                calls_by_space.setdefault(call.space, {})[index] = call
        for calls in calls_by_space.values():
            answers.update(zip(calls, self._answer(list(calls.values())), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _prepare(self, request: Request) -> Call:
        tensors = request.tensors
        on_host = [name for name, array in tensors.items() if isinstance(array, np.ndarray)]
        if self._device_id is not None:
            self._totals.host_inputs += len(self._model.bulk_inputs.intersection(on_host))
        if len(on_host) == len(tensors):
            return self._model.prepare(request, NUMPY)
        if self._gpu is None:
            raise BoxsieveError(
                "an input is on a GPU, but this instance has no GPU or no CuPy: "
                'set FORCE_CPU_ONLY_INPUT_TENSORS to "yes" to have Triton copy inputs to the host'
            )
        # In an ensemble, Triton leaves a tensor on the GPU of whichever instance made it.
        moved = {
            name: _copy_to_current_gpu(array)
            for name, array in tensors.items()
            if name not in on_host and array.__dlpack_device__()[1] != self._device_id
        }
        return self._model.prepare(request._replace(tensors={**tensors, **moved}), self._gpu)

    def _answer(self, calls: list[Call]) -> list[Answer]:
        try:
            with CPU_ENGINE.time_limit(self._seconds):
                results = _run(calls, self._totals)
            return [self._outputs(call, result) for call, result in zip(calls, results, strict=True)]
        except TimeoutError:
            if len(calls) == 1:
                return [ValueError(f"the request took longer than this model's limit_seconds of {self._seconds:g}")]
        except Exception as error:
            if len(calls) == 1:
                failure = BoxsieveError(f"the engine failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                return [failure]
        # The batch may have been too large for memory or time, or one request may be at fault.
        return [answer for call in calls for answer in self._answer([call])]

    def _outputs(self, call: Call, result: Any) -> Answer:
        for array, check in call.unchecked:  # the device is idle by now
            try:
                check(call.space.to_numpy(array))
            except ValueError as refusal:
                return refusal
        return {name: _served_array(getattr(result, name)) for name in self._output_names}


def _copy_to_current_gpu(array: Array) -> Array:
    import cupy

    with cupy.cuda.Device(array.__dlpack_device__()[1]):
        source = cupy.from_dlpack(array)
    return source.copy()  # CuPy copies to the current GPU, which `device_space` made the instance's own


def _served_array(array: Array) -> Array:
    if 0 in array.shape:  # Triton shares GPU memory by its address, and an empty array has none
        return np.empty(array.shape, array.dtype)
    return array.reshape(-1, 1) if len(array.shape) == 1 else array  # Triton has no scalars


def _run(calls: Sequence[Call], totals: Totals) -> list[Any]:
    started, space = time.perf_counter(), calls[0].space
    try:
        results, survivors = run_together(calls)
    finally:
        if not space.is_host:  # Triton reuses the inputs' memory as soon as it has the answers
            space.synchronize()  # type: ignore[attr-defined]
        totals.engine_seconds += time.perf_counter() - started  # a call that fails kept the instance busy too
    totals.engine_calls += 1
    totals.images += sum(call.plan.job.images for call in calls)
    if survivors is not None:
        totals.candidates += survivors.candidates()
        totals.detections += survivors.total()
    return results


def _assigned_gpu(config: ModelConfig, warn: Callable[[str], None]) -> Space | None:
    if config.device_id is None:
        return None
    if importlib.util.find_spec("cupy") is None:
        warn(f"{config.name} runs on the CPU, not GPU {config.device_id}: add boxsieve's 'cuda12' or 'cuda13' extra")
        return None
    from boxsieve.cuda.spaces import device_space

    return device_space(config.device_id)


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Triton loads models side by side. This way the first compiles the kernels, and the rest find them cached."""
    with Path(tempfile.gettempdir(), f"boxsieve-{os.getuid()}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
