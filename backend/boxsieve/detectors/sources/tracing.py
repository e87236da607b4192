"""From a torch module to an ONNX graph whose only free size is the batch."""

import io
import warnings
from collections.abc import Mapping, Sequence

import onnx
import torch
from torch import nn

from boxsieve.detectors.graphs import BATCH_AXIS, Tensor, extract

OPSET = 17  # the first with LayerNormalization, and every TensorRT 10 reads it


def trace(module: nn.Module, inputs: Mapping[str, torch.Tensor], output_names: Sequence[str]) -> onnx.ModelProto:
    """`inputs` are examples, batch-first, in the order of `forward`'s arguments."""
    examples = tuple(inputs.values())
    results: list[torch.Tensor] = []
    file = io.BytesIO()
    with module.register_forward_hook(lambda _, __, output: results.extend(output)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the sizes that tracing fixes, which are fixed on purpose
        torch.onnx.export(
            module.eval().requires_grad_(False),
            examples,
            file,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: {0: BATCH_AXIS} for name in inputs},
            opset_version=OPSET,
            dynamo=False,
        )
        # The exporter loses track of output sizes, which Triton's configs need.
        outputs = [
            Tensor(name, result.numpy().dtype, tuple(map(int, result.shape[1:]))).declaration()
            for name, result in zip(output_names, results, strict=True)
        ]
    model = onnx.load_from_string(file.getvalue())
    return extract(model, list(model.graph.input), outputs)
