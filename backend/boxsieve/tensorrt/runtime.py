"""A plan in TensorRT's runtime. Only a GPU can run this, so it holds nothing but the calls to TensorRT."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from boxsieve.core.errors import BadValueError, BoxsieveError
from boxsieve.core.files import MARKER
from boxsieve.tensorrt.library import import_tensorrt, name_and_version, started_logger
from boxsieve.tensorrt.loaded_plan import BatchShape, LoadedPlan, PlanInput


def load_plan(path: Path) -> LoadedPlan:
    """Load a plan onto the thread's current GPU."""
    path = path.resolve()  # the launcher serves repositories through links
    if not path.is_file():
        raise BoxsieveError(f"{path} is missing: {_how_to_build(path)}")
    tensorrt = import_tensorrt()
    try:
        runtime = tensorrt.Runtime(started_logger(tensorrt))
    except (TypeError, RuntimeError) as error:  # the bindings raise TypeError when CUDA does not start
        raise BoxsieveError(f"{name_and_version(tensorrt)} cannot start ({error}): run boxsieve check") from error
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot load {path}, and its log says why. "
            f"If another TensorRT or card built it, {_how_to_build(path)}"
        )
    context = engine.create_execution_context()
    if context is None:
        raise BoxsieveError(
            f"{name_and_version(tensorrt)} cannot prepare {path} to run, and its log says why. "
            "If the GPU's memory is full, export with a smaller --max-batch-size or --size"
        )
    return _TensorRtPlan(tensorrt, runtime, engine, context)


def _how_to_build(plan: Path) -> str:
    repository = next((folder for folder in plan.parents if (folder / MARKER).is_file()), None)
    if repository is None:
        return "build it here from its ONNX graph, with `boxsieve build` on the export that it came from"
    return f"build it with: boxsieve build {shlex.quote(str(repository))}"


class _TensorRtPlan:
    def __init__(self, tensorrt: ModuleType, runtime: Any, engine: Any, context: Any) -> None:
        self._context = context
        self._owners = runtime, engine  # a runtime must outlive its engine, and an engine its context
        inputs, outputs = {}, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = np.dtype(tensorrt.nptype(engine.get_tensor_dtype(name)))
            if engine.get_tensor_mode(name) == tensorrt.TensorIOMode.INPUT:
                shape = tuple(engine.get_tensor_shape(name))
                shapes = engine.get_tensor_profile_shape(name, 0) if -1 in shape else [shape]
                inputs[name] = PlanInput(dtype, tuple(shapes[0]), tuple(shapes[-1]))
            else:
                outputs[name] = dtype
        self.inputs: Mapping[str, PlanInput] = inputs
        self.outputs: Mapping[str, np.dtype] = outputs

    def set_input_shapes(self, shapes: Mapping[str, BatchShape]) -> Mapping[str, BatchShape]:
        accepted = all(self._context.set_input_shape(name, shape) for name, shape in shapes.items())
        try:
            if accepted and not self._context.infer_shapes():  # it returns the inputs that still lack a shape
                return {name: tuple(self._context.get_tensor_shape(name)) for name in self.outputs}
        except RuntimeError:  # sizes within the range that the layers cannot take, as one off the network's stride
            pass
        raise BadValueError(None, f"the network cannot take the shapes {dict(shapes)}: TensorRT's log says why")

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        bound = all(self._context.set_tensor_address(name, address) for name, address in addresses.items())
        if not (bound and self._context.execute_async_v3(stream)):
            raise BoxsieveError("TensorRT could not run the plan: its log says why")
