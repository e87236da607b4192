"""ONNX Runtime behind the interface of a loaded plan, on the emulated device. It is as strict as TensorRT."""

import ctypes
import math

import numpy as np
import onnx
import onnxruntime

from boxsieve.detectors.graphs import Tensor, declared_shape
from boxsieve.repository.revisions import read_recipes
from boxsieve.tensorrt.loaded_plan import ALIGNMENT, PlanInput
from tests.emulator.device import OWN_STREAM


class OnnxPlan:
    """Runs the graph beside `path`, within the shapes that the repository would build its plan for.

    `executions` lists each one's input shapes.
    """

    def __init__(self, path):
        path = path.resolve()
        repository = next(folder for folder in path.parents if (folder / "boxsieve.json").exists())
        folder = path.parent.relative_to(repository).as_posix()
        (recipe,) = (each for each in read_recipes(repository) if folder in (each.folder, *each.copies))
        graph = onnx.load(path.with_name("model.onnx")).graph
        self.inputs = {}
        for info in graph.input:
            shapes = recipe.profile(info.name) if info.name in recipe.dynamic_inputs else [declared_shape(info)]
            self.inputs[info.name] = PlanInput(Tensor.declared_by(info).dtype, shapes[0], shapes[-1])
        self.outputs = {info.name: Tensor.declared_by(info).dtype for info in graph.output}
        self.executions, self._output_dims = [], {}
        self._session = onnxruntime.InferenceSession(path.with_name("model.onnx"))

    def set_input_shapes(self, shapes):
        assert shapes.keys() == self.inputs.keys()
        for name, (_, smallest, largest) in self.inputs.items():
            assert all(low <= size <= high for low, size, high in zip(smallest, shapes[name], largest, strict=True))
        key, (images,) = tuple(shape[1:] for shape in shapes.values()), {shape[0] for shape in shapes.values()}
        if key not in self._output_dims:
            zeros = {name: np.zeros((1, *shape[1:]), self.inputs[name].dtype) for name, shape in shapes.items()}
            self._output_dims[key] = [result.shape[1:] for result in self._session.run(None, zeros)]
        outputs = {name: (images, *dims) for name, dims in zip(self.outputs, self._output_dims[key], strict=True)}
        self._input_shapes, self._output_shapes = dict(shapes), outputs
        return outputs

    def enqueue(self, addresses, stream):
        assert stream == OWN_STREAM
        assert addresses.keys() == {*self.inputs, *self.outputs}
        assert not any(address % ALIGNMENT for address in addresses.values())
        self.executions.append(self._input_shapes)
        feeds = {x: _at(addresses[x], shape, self.inputs[x].dtype) for x, shape in self._input_shapes.items()}
        for (name, dtype), result in zip(self.outputs.items(), self._session.run(None, feeds), strict=True):
            _at(addresses[name], self._output_shapes[name], dtype)[...] = result


def _at(address, shape, dtype):
    return np.frombuffer((ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address), dtype).reshape(
        shape
    )
