"""An ONNX graph on ONNX Runtime: what stands in for a TensorRT plan on a server without a GPU."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from boxsieve.core.cores import usable_cores
from boxsieve.core.errors import BadValueError, ConfigError
from boxsieve.steps.canvas_config import IMAGES, read_input_canvas
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.normalizer import Normalizer
from boxsieve.steps.onnx_sessions import Sessions
from boxsieve.steps.pixel_tensors import PIXEL_TENSORS, PIXELS, PLACEMENT, from_tensors
from boxsieve.steps.step import Answer, Request, Resources, in_order
from boxsieve.tensorrt.recipes import GRAPH_FILE

_LIMIT_INPUT_VALUES = 3 * 4096 * 4096
# The inputs of an instance's runs together, which bounds its memory on any number of cores: three photos of 800 by
# 1,067, or eight of 480 by 640. Networks with large inputs keep many threads busy each.
_VALUES_AT_ONCE = 8_000_000


class OnnxStep:
    """Runs `model.onnx` from the version folder.

    With the parameter `threads`, requests run one after another on that many. Otherwise they share the cores.
    With the optional inputs `scaled_pixels` and `canvas_placement`, a request may send those in place of `images`.
    """

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        threads = config.parameter("threads", int, 0)
        if threads < 0:
            raise ConfigError(f"parameter 'threads': expected 0 or more, got {threads}")
        self._limit = config.parameter("limit_input_values", int, _LIMIT_INPUT_VALUES)
        if self._limit <= 0:
            raise ConfigError(f"parameter 'limit_input_values': expected a positive integer, got {self._limit}")
        # The server itself holds the other inputs to their size.
        self._free_inputs = [name for name, tensor in config.inputs.items() if -1 in tensor.dims and name != PIXELS]
        self._batch_axes = 1 if config.max_batch_size else 0
        self._normalizer = _normalizer_for(config) if PIXELS in config.inputs else None
        config.reject_unread_parameters()
        self._sessions = Sessions(
            config.version_folder / GRAPH_FILE, threads, config.server_pid, bool(self._free_inputs)
        )
        self._own_cores = 1 if threads or config.server_pid is None else math.ceil(usable_cores() / config.instances)
        self._outputs, session = list(config.outputs), self._sessions.spinning
        inputs = [each.name for each in session.get_inputs()] + ([PIXELS, PLACEMENT] if self._normalizer else [])
        config.check_network(GRAPH_FILE, inputs, [each.name for each in session.get_outputs()])
        for each in session.get_inputs():
            _check_input(each, config)
        self._pool, self._clock = ThreadPoolExecutor(self._own_cores), resources.clock

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Each request is a run of its own. Merging them gains nothing on a CPU, and could change their answers."""
        largest = max((sum(each.size for each in request.tensors.values()) for request in requests), default=0)
        at_once = max(min(len(requests), self._own_cores, _VALUES_AT_ONCE // max(largest, 1)), 1)
        answers: dict[int, Answer] = {}
        waiting = iter(enumerate(requests))

        def work(session: Any) -> None:
            for index, request in waiting:
                try:
                    with self._clock.stage("network"):
                        answers[index] = self._answer(session, request)
                except Exception as error:
                    answers[index] = error

        with self._sessions.running(at_once) as session:
            if at_once == 1:
                work(session)
            else:
                list(self._pool.map(work, [session] * at_once))
        return in_order(answers)

    def _answer(self, session: Any, request: Request) -> Answer:
        feeds = dict(request.tensors)
        if self._normalizer is not None:
            with self._clock.stage("scaling"):
                _replace_pixels(feeds, self._normalizer)
        for name in self._free_inputs:
            if (count := math.prod(feeds[name].shape[self._batch_axes :])) > self._limit:
                raise BadValueError(
                    name, f"an image has {count:,} values, over this model's limit_input_values of {self._limit:,}"
                )
        return dict(zip(self._outputs, session.run(self._outputs, feeds), strict=True))


def _check_input(taken: Any, config: ModelConfig) -> None:
    """`taken` is ONNX Runtime's description of one of the graph's inputs."""
    declared = config.inputs[taken.name]
    kind = {"float32": "float", "float64": "double", "object": "string"}.get(declared.dtype.name, declared.dtype.name)
    sizes = tuple(size if isinstance(size, int) else -1 for size in taken.shape)  # none, if its rank is unknown
    dims = sizes[1:] if config.max_batch_size else sizes
    if taken.type != f"tensor({kind})" or (sizes and not declared.agrees_with(declared._replace(dims=dims))):
        raise ConfigError(f"input '{taken.name}': {GRAPH_FILE} takes {taken.type} {list(dims)}, got {declared}")


def _normalizer_for(config: ModelConfig) -> Normalizer:
    if not config.max_batch_size:
        raise ConfigError(f"input '{PIXELS}' needs a batch axis: expected a max_batch_size of 1 or more")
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
