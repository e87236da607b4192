"""A TensorRT plan: the requests of a batch become one execution on the instance's stream."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from boxsieve.core.errors import BadValueError, BoxsieveError, ConfigError
from boxsieve.cuda.device import Strided
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.plan_reference import PlanReference
from boxsieve.steps.step import Answer, Request, Resources, attempt, in_order, together_or_apart
from boxsieve.tensorrt.loaded_plan import ALIGNMENT, BatchShape
from boxsieve.tensorrt.recipes import PLAN_FILE

PlanInputs = Mapping[str, Strided | np.ndarray]


class PlanStep:
    """Runs `model.plan` from the version folder. Inputs may come from either side, and outputs stay on the GPU."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        if resources.gpu is None:
            raise BoxsieveError("a TensorRT plan needs an instance on a GPU, and boxsieve's 'tensorrt' extra")
        config.reject_unread_parameters()
        self._gpu, self._plan = resources.gpu, resources.load_plan(config.version_folder / PLAN_FILE)
        self._output_names, self._max_batch_size = tuple(config.outputs), config.max_batch_size
        self._check_against(config)
        # The first execution loads kernels and fails if memory is short, and neither should wait for a request.
        if reference := PlanReference.read(config.version_folder):
            reference.check(self._answer_now(reference.feeds()), config.version_folder / PLAN_FILE)
        else:
            self._answer_now({name: np.zeros(each.smallest, each.dtype) for name, each in self._plan.inputs.items()})

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        inputs, answers = attempt(self._read, requests)
        for places in self._executions(inputs):
            answers.update(zip(places, together_or_apart(self._run, [inputs[each] for each in places]), strict=True))
        return in_order(answers)

    def _answer_now(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        (answer,) = self._run([self._read(Request(feeds, {}))])
        assert not isinstance(answer, Exception)
        fetched = self._gpu.fetch_all(list(answer.values()))
        self._gpu.device.synchronize()
        return dict(zip(answer, fetched, strict=True))

    def _read(self, request: Request) -> PlanInputs:
        inputs = {name: self._gpu.packed(request.tensors[name]) for name in self._plan.inputs}
        for name, (dtype, smallest, largest) in self._plan.inputs.items():
            shape, given = (_images(inputs), *inputs[name].shape[1:]), inputs[name]
            fits = len(shape) == len(smallest) and all(map(_is_between, smallest, shape, largest))
            if not fits or shape != given.shape or given.dtype != dtype:
                raise BadValueError(
                    name,
                    f"this plan takes {dtype} from {list(smallest)} to {list(largest)}, "
                    f"with one batch size for all inputs, got {given.dtype} {list(given.shape)}",
                )
        return inputs

    def _executions(self, inputs: Mapping[int, PlanInputs]) -> Iterator[list[int]]:
        """Group requests of equal sizes, up to the largest batch."""
        groups: dict[tuple[BatchShape, ...], list[int]] = {}
        for place, tensors in inputs.items():
            group = groups.setdefault(tuple(array.shape[1:] for array in tensors.values()), [])
            if group and sum(_images(inputs[each]) for each in (*group, place)) > self._max_batch_size:
                yield group.copy()
                group.clear()
            group.append(place)
        yield from groups.values()

    def _run(self, batch: Sequence[PlanInputs]) -> list[Answer]:
        gpu, bounds = self._gpu, [0, *itertools.accumulate(map(_images, batch))]
        shapes = self._plan.set_input_shapes({name: (bounds[-1], *each.shape[1:]) for name, each in batch[0].items()})
        for name, shape in shapes.items():
            if -1 in shape:  # TensorRT learns such a size only while it runs
                raise BoxsieveError(f"{name}: expected a size that the pixels' values do not change, got {list(shape)}")
            if name in self._output_names and shape[:1] != (bounds[-1],):
                raise BoxsieveError(f"{name}: expected a row for each of {bounds[-1]} images, got {list(shape)}")
        joined = {name: gpu.join([inputs[name] for inputs in batch], ALIGNMENT) for name in self._plan.inputs}
        outputs = {name: gpu.device.new_array(shapes[name], dtype) for name, dtype in self._plan.outputs.items()}
        self._plan.enqueue({name: address for name, (_, address) in (joined | outputs).items()}, gpu.device.stream())
        return [
            {name: outputs[name][0][start:stop] for name in self._output_names}
            for start, stop in itertools.pairwise(bounds)
        ]

    def _check_against(self, config: ModelConfig) -> None:
        inputs, outputs = self._plan.inputs, self._plan.outputs
        config.check_network(PLAN_FILE, inputs, outputs)
        dtypes = {**{name: each.dtype for name, each in inputs.items()}, **outputs}
        for name, tensor in (*config.inputs.items(), *config.outputs.items()):
            if tensor.dtype != dtypes[name]:
                raise ConfigError(f"'{name}': expected the type of {PLAN_FILE}, {dtypes[name]}, got {tensor.data_type}")
        for name, (_, smallest, largest) in inputs.items():
            if smallest[:1] != (1,) or not 1 <= config.max_batch_size <= largest[0]:
                raise ConfigError(
                    f"max_batch_size: expected {PLAN_FILE} to take batches of 1 to {config.max_batch_size}, "
                    f"but its '{name}' is from {list(smallest)} to {list(largest)}"
                )


def _images(inputs: PlanInputs) -> int:
    return next(iter(inputs.values())).shape[0]


def _is_between(low: int, size: int, high: int) -> bool:
    return low <= size <= high
