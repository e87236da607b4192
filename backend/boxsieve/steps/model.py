"""A model instance's work: the step that its config names, and the end of each batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from boxsieve.core.engine import Array
from boxsieve.steps.instance_gpu import assigned_gpu
from boxsieve.steps.model_config import ONWARD, ModelConfig
from boxsieve.steps.photo_by_photo import PHOTO_BY_PHOTO, PhotoByPhoto
from boxsieve.steps.registry import build_step
from boxsieve.steps.step import Answer, Request, Resources, Runner
from boxsieve.steps.totals import Totals
from boxsieve.tensorrt import runtime
from boxsieve.tensorrt.loaded_plan import LoadedPlan


class Model:
    """Final outputs leave as host arrays: Triton would copy each GPU tensor alone, and wait for each."""

    def __init__(
        self,
        config: ModelConfig,
        totals: Totals,
        warn: Callable[[str], None],
        load_plan: Callable[[Path], LoadedPlan] = runtime.load_plan,
    ) -> None:
        self._by_photo = None
        if config.parameter(PHOTO_BY_PHOTO, bool, False):
            self._by_photo = PhotoByPhoto(config)
            config = self._by_photo.step_config
        self._repeated = [name for name in config.outputs if name + ONWARD in config.outputs]
        repeats = {name + ONWARD for name in self._repeated}
        config = replace(config, outputs={name: each for name, each in config.outputs.items() if name not in repeats})
        gpu = assigned_gpu(config, warn)
        self._runner = Runner(totals, gpu)
        self._step = build_step(config, Resources(totals, gpu, load_plan, self._runner))
        self._fetches_outputs = gpu is not None and not _feeds_another_step(config)
        self._runner.wait()

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one batch, in order. On return the GPU has finished with the inputs, and the outputs are whole."""
        return self._execute(requests) if self._by_photo is None else self._by_photo.execute(self._execute, requests)

    def _execute(self, requests: Sequence[Request]) -> list[Answer]:
        if self._repeated:
            requests = [each.with_tensors(each.tensors, _originals(each.wanted_outputs)) for each in requests]
        leaving: list[dict[str, Array]] = []
        try:
            answers = self._runner.run(self._step, requests)
            for index, (request, answer) in enumerate(zip(requests, answers, strict=True)):
                if self._fetches_outputs and not isinstance(answer, Exception):
                    answers[index] = wanted = {name: array for name, array in answer.items() if request.wants(name)}
                    leaving.append(wanted)
        finally:
            self._runner.wait(leaving)
        return [
            each.run_deferred() or self._with_repeats(answer) for each, answer in zip(requests, answers, strict=True)
        ]

    def _with_repeats(self, answer: Answer) -> Answer:
        if isinstance(answer, Exception) or not self._repeated:
            return answer
        return {**answer, **{name + ONWARD: answer[name] for name in self._repeated if name in answer}}


def _originals(outputs: Collection[str] | None) -> Collection[str] | None:
    return outputs and {*outputs, *(name.removesuffix(ONWARD) for name in outputs)}


def _feeds_another_step(config: ModelConfig) -> bool:
    """An operator that leaves a request's parameters alone leaves them to a later step, as proposals do."""
    is_before_an_operator = config.parameter("operator", str) in ("preprocess", "tensorrt")
    return is_before_an_operator or config.parameter("ignore_request_parameters", bool, False)
