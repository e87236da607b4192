"""Serving an operator: the requests of a batch become one engine call for each memory space."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from boxsieve.core.engine import Array, Space, Survivors
from boxsieve.core.errors import BadValueError, BoxsieveError, RefusalError
from boxsieve.cpu.engine import CPU_ENGINE
from boxsieve.cpu.spaces import NUMPY
from boxsieve.cuda.engine import CudaSurvivors
from boxsieve.ops.operator import Call, run_together
from boxsieve.steps.model_config import REVISION, ModelConfig
from boxsieve.steps.operator_model import OperatorModel, check_not_transposed
from boxsieve.steps.step import Answer, Request, Resources, attempt, in_order, together_or_apart


class BatchedOperatorStep:
    """A request runs where its tensors are: on the instance's GPU if any is on a GPU, and else on the CPU."""

    def __init__(self, config: ModelConfig, resources: Resources) -> None:
        self._revision = config.parameter(REVISION, int) if REVISION in config.outputs else None
        config.outputs = {name: each for name, each in config.outputs.items() if name != REVISION}
        self._model, self._totals, self._gpu = OperatorModel(config), resources.totals, resources.gpu
        self._output_names, self._seconds = tuple(config.outputs), self._model.limit_seconds
        self._expects_gpu_inputs = config.device_id is not None
        self._try_the_engines()
        self._model.check_declared_sizes()

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        sent = self._send_small_inputs(requests)
        calls, answers = attempt(functools.partial(self._prepare, sent), requests)
        places_by_space: dict[Space, list[int]] = {}
        for index, call in calls.items():
            places_by_space.setdefault(call.space, []).append(index)
        for places in places_by_space.values():
            work = [(requests[index], calls[index]) for index in places]
            answers.update(zip(places, together_or_apart(self._answer, work), strict=True))
        return in_order(answers)

    def _try_the_engines(self) -> None:
        """Both give the same bits, unless the card, its driver or the compiler is at fault."""
        (expected,), _ = run_together([self._model.sample_call(NUMPY)])
        if self._gpu is None:
            return
        (result,), _ = run_together([self._model.sample_call(self._gpu.space)])
        for name in self._output_names:
            if self._gpu.space.to_numpy(getattr(result, name)).tobytes() != getattr(expected, name).tobytes():
                raise BoxsieveError(f"on a sample, the GPU's {name} differs from the CPU's: run boxsieve check")

    def _send_small_inputs(self, requests: Sequence[Request]) -> dict[int, Array]:
        """Sizes and counts that follow other tensors to the GPU share one copy. Return each by its host array's id."""
        if self._gpu is None:
            return {}
        small = [
            array
            for request in requests
            if not all(isinstance(each, np.ndarray) for each in request.tensors.values())
            for name, array in request.tensors.items()
            if isinstance(array, np.ndarray) and name not in self._model.bulk_inputs
        ]
        return dict(zip(map(id, small), self._gpu.send_all(small), strict=True)) if small else {}

    def _prepare(self, sent: Mapping[int, Array], request: Request) -> Call:
        tensors = request.tensors
        on_host = [name for name, array in tensors.items() if isinstance(array, np.ndarray)]
        if self._expects_gpu_inputs:
            self._totals.host_inputs += len(self._model.bulk_inputs.intersection(on_host))
        if len(on_host) == len(tensors):
            return self._model.prepare(request, NUMPY)
        if self._gpu is None:
            raise BoxsieveError(
                "an input is on a GPU, but this instance has no GPU or no CuPy: "
                'set FORCE_CPU_ONLY_INPUT_TENSORS to "yes" to have Triton copy inputs to the host'
            )
        local = {name: self._gpu.local(sent.get(id(array), array)) for name, array in tensors.items()}
        call = self._model.prepare(request.with_tensors(local), self._gpu.space)
        originals, unchecked = {id(local[name]): tensors[name] for name in on_host}, []
        for array, check in call.unchecked:
            if id(array) in originals:
                check(originals[id(array)])
            else:
                unchecked.append((array, check))
        return call._replace(unchecked=unchecked)

    def _answer(self, work: Sequence[tuple[Request, Call]]) -> list[Answer]:
        results, survivors = self._run([call for _, call in work])
        if self._gpu is not None:
            for request, call in work:
                for array, check in call.unchecked:
                    request.deferred.append(functools.partial(check, self._gpu.fetch(array)))
            if isinstance(survivors, CudaSurvivors):
                survivors.fetch_counts(self._gpu.device)
        for (request, call), result in zip(work, results, strict=True):
            if self._model.may_be_transposed(call):
                scores = self._gpu.fetch(result.detection_scores) if self._gpu else result.detection_scores
                request.deferred.append(functools.partial(check_not_transposed, call, scores))
        if survivors is not None:
            work[0][0].deferred.append(functools.partial(self._count, survivors))
        answers = [{name: _with_row_axis(getattr(result, name)) for name in self._output_names} for result in results]
        if self._revision is not None:
            for answer, (_, call) in zip(answers, work, strict=True):
                answer[REVISION] = np.full((call.plan.job.images, 1), self._revision, np.int32)
        return list(answers)

    def _run(self, calls: Sequence[Call]) -> tuple[list[Any], Survivors | None]:
        totals, started = self._totals, time.perf_counter()
        try:
            with CPU_ENGINE.time_limit(self._seconds):
                outcome = run_together(calls)
        except TimeoutError:
            raise BadValueError(
                None, f"the request took longer than this model's limit_seconds of {self._seconds:g}"
            ) from None
        except RefusalError:
            raise
        except Exception as error:
            raise BoxsieveError(f"the engine failed: {type(error).__name__}: {error}") from error
        finally:
            totals.engine_seconds += time.perf_counter() - started  # a call that fails kept the instance busy too
        totals.engine_calls += 1
        totals.images += sum(call.plan.job.images for call in calls)
        return outcome

    def _count(self, survivors: Survivors) -> None:
        self._totals.candidates += survivors.candidates()
        self._totals.detections += survivors.total()


def _with_row_axis(array: Array) -> Array:
    """A served tensor has an axis after the batch's."""
    return array.reshape(array.shape[0], 1) if len(array.shape) == 1 else array
