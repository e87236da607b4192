"""One model instance: Triton's requests in, a step's answers out. It runs only inside Triton."""

import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from boxsieve.backend.metrics import Publisher
from boxsieve.backend.triton_config import read_config
from boxsieve.core import shared_memory
from boxsieve.core.engine import Array
from boxsieve.core.errors import BoxsieveError, RefusalError
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Answer, Request
from boxsieve.steps.totals import Totals
from boxsieve.tensorrt import runtime
from boxsieve.tensorrt.loaded_plan import LoadedPlan

# Triton's NumPy bindings lose data under NumPy 2, and its DLPack import crashes on NumPy 1's arrays.
_NUMPY_1 = np.__version__.startswith("1.")
_NO_PARAMETERS: dict[str, Any] = {}


class Instance:
    """`load_plan` lets a benchmark or a test put another network in TensorRT's place."""

    def __init__(self, arguments: dict[str, str], load_plan: Callable[[Path], LoadedPlan] = runtime.load_plan) -> None:
        config = read_config(arguments)
        _check_numpy(config)
        if warning := shared_memory.shortage():  # Triton logs nothing when a request finds no room there
            triton.Logger.log_warn(f"{config.name}: {warning}")
        self._name, self._totals = config.name, Totals()
        self._model = Model(config, self._totals, triton.Logger.log_warn, load_plan)
        self._byte_inputs = {name for name, tensor in config.inputs.items() if tensor.data_type == "TYPE_STRING"}
        self._publisher = None
        try:
            self._publisher = Publisher(triton.MetricFamily, config, self._totals)
        except triton.TritonModelException as error:  # the server runs with metrics turned off
            triton.Logger.log_warn(f"{config.name} publishes no metrics: {error}")

    def execute(self, requests: list[Any]) -> list[Any]:
        self._totals.requests_in_progress = len(requests)
        batch = [self._read(request) for request in requests]
        try:
            answers = self._model.execute(batch)
        except Exception as error:
            answers = [error] * len(requests)
        self._totals.requests_in_progress = 0
        return list(map(self._respond, batch, answers))

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.close()

    def _read(self, request: Any) -> Request:
        tensors = {}
        for tensor in request.inputs():
            name = tensor.name()
            if not tensor.is_cpu():
                tensors[name] = tensor
            elif _NUMPY_1 or name in self._byte_inputs:
                tensors[name] = tensor.as_numpy()
            else:
                tensors[name] = np.require(np.from_dlpack(tensor), requirements="A")  # Triton packs tensors unaligned
        return Request(tensors, _parameters(request), request.requested_output_names())

    def _respond(self, request: Request, answer: Answer) -> Any:
        if not isinstance(answer, Exception):
            try:
                return triton.InferenceResponse([_output(name, answer[name]) for name in request.wanted_outputs or ()])
            except Exception as failure:
                answer = failure
        if isinstance(answer, RefusalError):
            self._totals.refusals += 1
            error = triton.TritonError(str(answer), triton.TritonError.INVALID_ARG)
        else:
            self._totals.failures += 1
            triton.Logger.log_error(f"{self._name}: {''.join(traceback.format_exception(answer))}")
            error = triton.TritonError(f"{type(answer).__name__}: {answer}", triton.TritonError.INTERNAL)
        return triton.InferenceResponse([], error)


def _check_numpy(config: ModelConfig) -> None:
    """A Triton that was built for NumPy 1 garbles BYTES tensors under NumPy 2, and the model's process aborts."""
    names = [name for name, each in {**config.inputs, **config.outputs}.items() if each.data_type == "TYPE_STRING"]
    if _NUMPY_1 or not names:
        return
    if triton.Tensor.from_dlpack("probe", np.arange(2, dtype=np.uint8)).as_numpy().tolist() != [0, 1]:
        raise BoxsieveError(
            f"this Triton cannot pass BYTES tensors such as '{names[0]}' under NumPy {np.__version__}: "
            "pip install 'numpy<2'"
        )


def _parameters(request: Any) -> dict[str, Any]:
    try:
        text = request.parameters()
    except UnicodeDecodeError as error:
        text = error.object.decode(errors="replace")
    return _NO_PARAMETERS if text == "{}" else json.loads(text)


def _output(name: str, array: Array) -> Any:
    if 0 in array.shape:  # Triton shares GPU memory by its address, and an empty array has none
        return triton.Tensor(name, np.empty(array.shape, array.dtype))
    if isinstance(array, np.ndarray):
        if _NUMPY_1 or array.dtype == object:
            return triton.Tensor(name, array)
        array = np.require(array, requirements=["C", "W"])  # what DLPack can export
    return triton.Tensor.from_dlpack(name, array)
