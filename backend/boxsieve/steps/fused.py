"""Several steps in one model. Tensors pass between them where they lie, and only the outputs come to the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.steps.model_config import ModelConfig, TensorConfig, tensor_configs
from boxsieve.steps.registry import build_step
from boxsieve.steps.step import Answer, BuiltStep, HostStep, Request, Resources, in_order


class _WiredStep(NamedTuple):
    """The maps go from the step's own names to the model's."""

    built: BuiltStep
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    still_needed: frozenset[str] = frozenset()  # by later steps, or as outputs


class FusedStep:
    """The parameter `steps` names the steps in order, and a step `nms` has the parameters that start with `nms.`.

    Its `inputs` and `outputs` list its tensors as a config does. Each entry's `tensor` is the model's name for it.
    """

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._runner, self._output_names = resources.runner, tuple(config.outputs)
        known, steps = dict(config.inputs), []
        for name in config.parameter("steps", tuple[str, ...]):
            (inputs, input_map), (outputs, output_map) = (
                _tensors(config, f"{name}.{x}") for x in ("inputs", "outputs")
            )
            for key, source in input_map.items():
                _check_source(f"input '{key}' of step '{name}'", inputs[key], source, known)
            known |= {target: outputs[key] for key, target in output_map.items()}
            try:
                built = build_step(config.of_step(name, inputs, outputs), resources)
            except (ConfigError, RefusalError) as error:
                raise ConfigError(f"step '{name}': {error}") from error
            steps.append(_WiredStep(built, input_map, output_map))
        for name, output in config.outputs.items():
            _check_source(f"output '{name}'", output, name, known)
        self._steps = [
            each._replace(still_needed=frozenset(config.outputs).union(*(x.input_map.values() for x in steps[i + 1 :])))
            for i, each in enumerate(steps)
        ]

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        alive = {index: request.tensors for index, request in enumerate(requests)}
        answers: dict[int, Answer] = {}
        for wired in self._steps:
            self._advance(wired, requests, alive, answers)
        for index, tensors in alive.items():
            answers[index] = {x: tensors[x] for x in self._output_names if requests[index].wants(x)}
        return in_order(answers)

    def _advance(
        self,
        wired: _WiredStep,
        requests: Sequence[Request],
        alive: dict[int, Mapping[str, Array]],
        failed: dict[int, Answer],
    ) -> None:
        """Run one step on the requests that are `alive`, and drop the tensors that nothing reads again."""
        batch = [
            requests[index].with_tensors({key: tensors[source] for key, source in wired.input_map.items()})
            for index, tensors in alive.items()
        ]
        # The outputs so far share a host step's wait, so that the batch needs no other at its end.
        on_host = isinstance(wired.built.step, HostStep)
        finished = [
            {x: tensors[x] for x in self._output_names if on_host and x in tensors and requests[index].wants(x)}
            for index, tensors in alive.items()
        ]
        answers = self._runner.run(wired.built, batch, finished)
        for index, answer, fetched in zip(list(alive), answers, finished, strict=True):
            tensors = alive.pop(index)
            if isinstance(answer, Exception):
                failed[index] = answer
            else:
                tensors = {**tensors, **fetched, **{target: answer[key] for key, target in wired.output_map.items()}}
                alive[index] = {name: array for name, array in tensors.items() if name in wired.still_needed}


def _tensors(config: ModelConfig, parameter: str) -> tuple[dict[str, TensorConfig], dict[str, str]]:
    entries: list[dict[str, Any]] = config.parameter(parameter, list)
    try:
        return tensor_configs(entries), {entry["name"]: entry["tensor"] for entry in entries}
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"parameter '{parameter}': expected objects with name, data_type, dims and tensor") from None


def _check_source(subject: str, wanted: TensorConfig, source: str, known: Mapping[str, TensorConfig]) -> None:
    if source not in known or known[source].optional:
        raise ConfigError(f"{subject}: expected '{source}' to be a required input, or an earlier step's output")
    if not wanted.agrees_with(known[source]):
        raise ConfigError(f"{subject}: expected {known[source]}, as '{source}' is, got {wanted}")
