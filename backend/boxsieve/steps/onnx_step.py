"""An ONNX graph on ONNX Runtime: what stands in for a TensorRT plan on a server without a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxsieve.core.errors import BadValueError, ConfigError, import_extra
from boxsieve.steps.canvas_config import IMAGES, read_input_canvas
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.normalizer import Normalizer
from boxsieve.steps.pixel_tensors import PIXEL_TENSORS, PIXELS, PLACEMENT, from_tensors
from boxsieve.steps.step import Answer, Request, Resources, attempt, in_order
from boxsieve.tensorrt.recipes import GRAPH_FILE

_LIMIT_INPUT_VALUES = 3 * 4096 * 4096


class OnnxStep:
    """Runs `model.onnx` from the version folder. The parameter `threads` defaults to one per core.

    With the optional inputs `scaled_pixels` and `canvas_placement`, a request may send those in place of `images`.
    """

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        onnxruntime = import_extra("onnxruntime", "server")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads = config.parameter("threads", int, 0)
        if threads < 0:
            raise ConfigError(f"parameter 'threads': expected 0 or more, got {threads}")
        self._limit = config.parameter("limit_input_values", int, _LIMIT_INPUT_VALUES)
        if self._limit <= 0:
            raise ConfigError(f"parameter 'limit_input_values': expected a positive integer, got {self._limit}")
        # The server itself holds the other inputs to their size.
        self._free_inputs = [name for name, tensor in config.inputs.items() if -1 in tensor.dims and name != PIXELS]
        self._normalizer = _normalizer_for(config) if PIXELS in config.inputs else None
        config.reject_unread_parameters()
        # Idle threads that spin would take the cores from the next step.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            config.version_folder / GRAPH_FILE, options, providers=["CPUExecutionProvider"]
        )
        self._outputs = list(config.outputs)
        inputs = [each.name for each in self._session.get_inputs()] + ([PIXELS, PLACEMENT] if self._normalizer else [])
        config.check_network(GRAPH_FILE, inputs, [each.name for each in self._session.get_outputs()])
        for each in self._session.get_inputs():
            _check_input(each, config)

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """One image already keeps every core busy, so merging requests would only add copies."""
        answers, failures = attempt(self._answer, requests)
        return in_order(answers | failures)

    def _answer(self, request: Request) -> Answer:
        feeds = dict(request.tensors)
        if self._normalizer is not None:
            _replace_pixels(feeds, self._normalizer)
        for name in self._free_inputs:
            if (count := math.prod(feeds[name].shape[1:])) > self._limit:
                raise BadValueError(
                    name, f"an image has {count:,} values, over this model's limit_input_values of {self._limit:,}"
                )
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))


def _check_input(taken: Any, config: ModelConfig) -> None:
    """`taken` is ONNX Runtime's description of one of the graph's inputs."""
    declared = config.inputs[taken.name]
    kind = {"float32": "float", "float64": "double", "object": "string"}.get(declared.dtype.name, declared.dtype.name)
    sizes = tuple(size if isinstance(size, int) else -1 for size in taken.shape)  # none, if its rank is unknown
    dims = sizes[1:] if config.max_batch_size else sizes
    if taken.type != f"tensor({kind})" or (sizes and not declared.agrees_with(declared._replace(dims=dims))):
        raise ConfigError(f"input '{taken.name}': {GRAPH_FILE} takes {taken.type} {list(dims)}, got {declared}")


def _normalizer_for(config: ModelConfig) -> Normalizer:
    for name, tensor in PIXEL_TENSORS.items():
        if config.inputs.get(name) != tensor._replace(optional=True):
            raise ConfigError(f"input '{name}': expected an optional {tensor}, got {config.inputs.get(name)}")
    return Normalizer(read_input_canvas(config), None)


def _replace_pixels(feeds: dict[str, np.ndarray], normalizer: Normalizer) -> None:
    sent = [name for name in (IMAGES, PIXELS, PLACEMENT) if name in feeds]
    if sent == [PIXELS, PLACEMENT]:
        photos = from_tensors(feeds.pop(PIXELS), feeds.pop(PLACEMENT), normalizer.canvas)
        (feeds[IMAGES],) = normalizer.normalize([photos])
    elif sent != [IMAGES]:
        raise BadValueError(
            None, f"expected either {IMAGES}, or {PIXELS} and {PLACEMENT}, got {', '.join(sent) or 'none'}"
        )
