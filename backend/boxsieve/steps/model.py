"""A model instance's work: the step that its config names, and one wait for the GPU in each batch."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from boxsieve.steps.instance_gpu import assigned_gpu
from boxsieve.steps.model_config import ModelConfig
from boxsieve.steps.step import Answer, Request, Resources, Step
from boxsieve.steps.totals import Totals
from boxsieve.tensorrt import runtime
from boxsieve.tensorrt.loaded_plan import LoadedPlan


class Model:
    def __init__(
        self,
        config: ModelConfig,
        totals: Totals,
        warn: Callable[[str], None],
        load_plan: Callable[[Path], LoadedPlan] = runtime.load_plan,
    ) -> None:
        self._totals, self._gpu = totals, assigned_gpu(config, warn)
        self._step = build_step(config, Resources(totals, self._gpu, load_plan))
        self._wait()  # for the steps' trial runs

    def execute(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer one batch, in order. On return the GPU has finished with the inputs, and the outputs are whole."""
        try:
            answers = self._step.execute(requests)
        finally:
            self._totals.engine_seconds += self._wait()
        for index, request in enumerate(requests):
            for action in request.deferred:
                try:
                    action()
                except Exception as error:
                    answers[index] = error
        return answers

    def _wait(self) -> float:
        if self._gpu is None:
            return 0
        started = time.perf_counter()
        self._gpu.device.synchronize()
        return time.perf_counter() - started


def build_step(config: ModelConfig, resources: Resources) -> Step:
    step = _step_class(config)(config, resources)
    config.reject_unread_parameters()
    return step


def _step_class(config: ModelConfig) -> Callable[[ModelConfig, Resources], Step]:
    """Each kind is imported on demand, so that an operator needs neither Pillow nor ONNX Runtime."""
    match config.parameter("operator", str):
        case "preprocess":
            from boxsieve.steps.preprocess import PreprocessStep

            return PreprocessStep
        case "onnx":
            from boxsieve.steps.onnx_step import OnnxStep

            return OnnxStep
        case "tensorrt":
            from boxsieve.steps.plan_step import PlanStep

            return PlanStep
        case "keypoints":
            from boxsieve.steps.finish.keypoints import KeypointsStep

            return KeypointsStep
        case "corners":
            from boxsieve.steps.finish.corners import CornersStep

            return CornersStep
        case "masks":
            from boxsieve.steps.finish.masks import MasksStep

            return MasksStep
        case "pasted_masks":
            from boxsieve.steps.finish.pasted_masks import PastedMasksStep

            return PastedMasksStep
        case "heatmap_keypoints":
            from boxsieve.steps.finish.heatmap_keypoints import HeatmapKeypointsStep

            return HeatmapKeypointsStep
        case "fused":
            from boxsieve.steps.fused import FusedStep

            return lambda config, resources: FusedStep(config, resources, build_step)
    from boxsieve.steps.operator_step import BatchedOperatorStep

    return BatchedOperatorStep
