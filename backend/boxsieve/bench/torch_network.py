"""The network of the GPU's serving benchmark: as an ONNX graph for TensorRT, or as a plan that torch runs."""

import contextlib
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch import nn

from boxsieve.bench import inputs
from boxsieve.detectors.options import DEFAULT_MAX_BATCH_SIZE
from boxsieve.tensorrt.loaded_plan import BatchShape, PlanInput
from boxsieve.tensorrt.recipes import GRAPH_FILE

INPUT, IMAGE_SHAPE = "images", (3, 640, 640)
_CHANNELS = (3, 16, 32, 64, 128, 256)
_PIXELS_PER_UNIT = 100


class SeededNetwork(nn.Module):
    """Seeded convolutions move the boxes of the `dense` workload.

    An image's boxes move together, so the answer shows which pixels came in, and rounding cannot change what is kept.
    """

    def __init__(self) -> None:
        super().__init__()
        random, layers = np.random.default_rng(0), []
        for before, after in itertools.pairwise(_CHANNELS):
            convolution = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
            weights = random.normal(0, (2 / (9 * before)) ** 0.5, (after, before, 3, 3))
            convolution.weight.data = torch.tensor(weights, dtype=torch.float32)
            layers += [convolution, nn.ReLU()]
        self.layers = nn.Sequential(*layers)
        prediction = torch.tensor(inputs.dense_yolo(1, 0)["prediction"])
        self.register_buffer("prediction", prediction)
        self.register_buffer("gains", _PIXELS_PER_UNIT * (torch.arange(prediction.shape[1]) < 2).float()[:, None])
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.prediction + self.gains * self.layers(images).mean((1, 2, 3)).reshape(-1, 1, 1)


def write_network(path: Path) -> Path:
    names = {"input_names": [INPUT], "output_names": ["head"], "dynamic_axes": {INPUT: {0: "N"}, "head": {0: "N"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the newer exporter needs another package
        torch.onnx.export(
            SeededNetwork(), (torch.zeros(1, *IMAGE_SHAPE),), path, opset_version=17, dynamo=False, **names
        )
    return path


class TorchPlan:
    """The network as a `LoadedPlan`, where TensorRT is missing. The graph beside `path` only names its output."""

    device = "cuda"

    def __init__(self, path: Path) -> None:
        (self._output,) = (each.name for each in onnx.load(path.with_name(GRAPH_FILE)).graph.output)
        float32 = np.dtype(np.float32)
        self.inputs: Mapping[str, PlanInput] = {
            INPUT: PlanInput(float32, (1, *IMAGE_SHAPE), (DEFAULT_MAX_BATCH_SIZE, *IMAGE_SHAPE))
        }
        self.outputs: Mapping[str, np.dtype] = {self._output: float32}
        self._network = SeededNetwork().to(self.device)  # this waits for its copies, so any stream may read them

    def set_input_shapes(self, shapes: Mapping[str, BatchShape]) -> Mapping[str, BatchShape]:
        self._shapes = {INPUT: shapes[INPUT], self._output: (shapes[INPUT][0], *self._network.prediction.shape[1:])}
        return {self._output: self._shapes[self._output]}

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        with self.on_stream(stream):
            images, output = (self.view(addresses[name], shape) for name, shape in self._shapes.items())
            output.copy_(self._network(images))

    def on_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream))

    def view(self, address: int, shape: BatchShape) -> torch.Tensor:
        interface = {"data": (address, False), "shape": tuple(shape), "typestr": "<f4", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
