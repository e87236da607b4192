"""An ONNX graph on ONNX Runtime: what stands in for a TensorRT plan on a server without a GPU."""

import math
from collections.abc import Sequence

from boxsieve.core.errors import import_extra
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Answer, Request

GRAPH_FILE = "model.onnx"
_LIMIT_INPUT_VALUES = 3 * 4096 * 4096


class OnnxStep:
    """Runs `model.onnx` from the version folder. The parameter `threads` defaults to one per core."""

    def __init__(self, config: ModelConfig) -> None:
        onnxruntime = import_extra("onnxruntime", "server")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads = config.parameter("threads", int, 0)
        if threads < 0:
            raise ValueError(f"parameter 'threads': expected 0 or more, got {threads}")
        self._limit = config.parameter("limit_input_values", int, _LIMIT_INPUT_VALUES)
        # Triton itself holds the other inputs to their size.
        self._free_inputs = [name for name, tensor in config.inputs.items() if -1 in tensor.dims]
        config.reject_unread_parameters()
        # Idle threads that spin would take the cores from the ensemble's next step.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            config.version_folder / GRAPH_FILE, options, providers=["CPUExecutionProvider"]
        )
        self._outputs = list(config.outputs)

        inputs = sorted(each.name for each in self._session.get_inputs())
        if sorted(config.inputs) != inputs:
            raise ValueError(f"expected the inputs of {GRAPH_FILE}, {inputs}, got {sorted(config.inputs)}")
        outputs = sorted(each.name for each in self._session.get_outputs())
        if not set(self._outputs) <= set(outputs):
            raise ValueError(f"expected outputs of {GRAPH_FILE}, {outputs}, got {sorted(self._outputs)}")

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """One image already keeps every core busy, so merging requests would only add copies."""
        return [self._answer(request) for request in requests]

    def _answer(self, request: Request) -> Answer:
        for name in self._free_inputs:
            if (count := math.prod(request.tensors[name].shape[1:])) > self._limit:
                return ValueError(
                    f"{name}: an image has {count:,} values, over this model's limit_input_values of {self._limit:,}"
                )
        try:
            results = self._session.run(self._outputs, dict(request.tensors))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            return error
        return dict(zip(self._outputs, results, strict=True))
