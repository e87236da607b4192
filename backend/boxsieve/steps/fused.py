"""Several steps in one model. Tensors pass between them where they lie, and only the outputs come to the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from boxsieve.core.engine import Array
from boxsieve.core.errors import ConfigError, RefusalError
from boxsieve.steps.finish.base import FinishingStep
from boxsieve.steps.model_config import ModelConfig, TensorConfig, tensor_configs
from boxsieve.steps.step import Answer, Request, Resources, Step, in_order


class _WiredStep(NamedTuple):
    """The maps go from the step's own names to the model's."""

    step: Step
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    still_needed: frozenset[str] = frozenset()  # by later steps, or as outputs


class FusedStep:
    """The parameter `steps` names the steps in order, and a step `nms` has the parameters that start with `nms.`.

    Its `inputs` and `outputs` list its tensors as a config does. Each entry's `tensor` is the model's name for it.
    """

    def __init__(
        self, config: ModelConfig, resources: Resources, build_step: Callable[[ModelConfig, Resources], Step]
    ) -> None:
        self._gpu, self._output_names = resources.gpu, tuple(config.outputs)
        known, steps, written_late = dict(config.inputs), [], set[str]()
        for name in config.parameter("steps", tuple[str, ...]):
            (inputs, input_map), (outputs, output_map) = (
                _tensors(config, f"{name}.{x}") for x in ("inputs", "outputs")
            )
            for key, source in input_map.items():
                _check_source(f"input '{key}' of step '{name}'", inputs[key], source, known)
            known |= {target: outputs[key] for key, target in output_map.items()}
            try:
                step = build_step(config.of_step(name, inputs, outputs), resources)
            except (ConfigError, RefusalError) as error:
                raise ConfigError(f"step '{name}': {error}") from error
            read_at_once = step.reads_at_once if isinstance(step, FinishingStep) else input_map
            if unwritten := written_late.intersection(input_map[key] for key in read_at_once):
                raise ConfigError(
                    f"step '{name}': '{min(unwritten)}' is a finishing step's output, which is written only once the "
                    "other steps have run: join the two in an ensemble"
                )
            if isinstance(step, FinishingStep):
                written_late.update(output_map.values())
            steps.append(_WiredStep(step, input_map, output_map))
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
            answers[index] = {x: self._to_host(tensors[x]) for x in self._output_names if requests[index].wants(x)}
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
        for index, answer in zip(list(alive), wired.step.execute(batch), strict=True):
            tensors = alive.pop(index)
            if isinstance(answer, Exception):
                failed[index] = answer
            else:
                tensors = {**tensors, **{target: answer[key] for key, target in wired.output_map.items()}}
                alive[index] = {name: array for name, array in tensors.items() if name in wired.still_needed}

    def _to_host(self, array: Array) -> Array:
        return array if self._gpu is None else self._gpu.fetch(array)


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
