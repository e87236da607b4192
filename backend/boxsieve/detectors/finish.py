"""Keypoints, corners and masks for a pipeline. Each function adds the step that brings them to the photo's pixels."""

from collections.abc import Mapping
from typing import Literal

from boxsieve.detectors.pipeline import FinishStep, Kind, ModelOutput, Pipeline
from boxsieve.steps.finish.base import BOXES, COUNT
from boxsieve.steps.finish.corners import CORNERS
from boxsieve.steps.finish.keypoints import INDICES, KEYPOINTS, POINTS
from boxsieve.steps.finish.mask_taps import STRIDE
from boxsieve.steps.finish.masks import COEFFICIENTS, MASKS, PROTOTYPES
from boxsieve.steps.model_config import TensorConfig

MASK_ROWS = {MASKS: TensorConfig("TYPE_STRING", ())}


def with_keypoints(
    pipeline: Pipeline,
    source: str,
    points: int,
    values: Literal[2, 3],
    *,
    per_candidate: bool = False,
    clip: bool = False,
) -> Pipeline:
    """`source` has a row for each detection, or for each candidate, of `points` times x, y and perhaps confidence.

    They are in the units of the network's boxes. `clip` keeps them within the photo.
    """
    sources = {POINTS: source} | _detections(pipeline, *([INDICES] if per_candidate else []))
    rows = {KEYPOINTS: TensorConfig("TYPE_FP32", (points, 3))}
    step = FinishStep("keypoints", "keypoints", {"values_per_point": values, "clip": clip}, sources, rows)
    return with_finish(pipeline, step, {KEYPOINTS: Kind.KEYPOINTS})


def with_corners(pipeline: Pipeline, box_unit: float = 1) -> Pipeline:
    """For an operator whose boxes are centres, sizes and clockwise radians, in units of `box_unit` pixels."""
    rows = {BOXES: TensorConfig("TYPE_FP32", (4,)), CORNERS: TensorConfig("TYPE_FP32", (4, 2))}
    step = FinishStep("corners", "corners", {"box_unit": box_unit}, _detections(pipeline), rows)
    return with_finish(pipeline, step, {BOXES: Kind.BOXES, CORNERS: Kind.CORNERS})


def with_masks(
    pipeline: Pipeline, coefficients: str, prototypes: str, *, drop_empty: bool = False, stride: float = STRIDE
) -> Pipeline:
    """The sources are [M,E] and [E,H,W]. `drop_empty` removes a detection whose mask has no pixel.

    The prototypes' `stride` counts only where each photo has its own canvas.
    """
    canvas, operator = pipeline.canvas, f"{pipeline.detection_step}."
    passed = {name: x for name, x in pipeline.outputs.items() if drop_empty and x.source.startswith(operator)}
    extent: dict[str, tuple[float, float]] = {"canvas_extent": (canvas.width, canvas.height)}
    if canvas.normalized_boxes:
        extent = {"canvas_extent": (1, 1)}
    elif canvas.follows_photo:
        extent = {"cell_extent": (stride, stride)}
    step = FinishStep(
        "masks",
        "masks",
        {**extent, "drop_empty": drop_empty},
        {COEFFICIENTS: coefficients, PROTOTYPES: prototypes} | _detections(pipeline, *passed),
        MASK_ROWS,
        passes_on=tuple(passed),
        has_kernel=True,
    )
    return with_finish(pipeline, step, {name: x.kind for name, x in passed.items()} | {MASKS: Kind.MASKS})


def with_finish(pipeline: Pipeline, step: FinishStep, kinds: Mapping[str, Kind]) -> Pipeline:
    """Serve these outputs of the step. The tensor model gets them too, except masks, which have a photo's size."""
    outputs = {name: ModelOutput(f"{step.name}.{name}", kind) for name, kind in kinds.items()}
    in_tensor_model = (
        Kind.MASKS not in kinds.values() and pipeline.tensor_model_outputs.get(BOXES) == pipeline.outputs[BOXES]
    )
    return pipeline._replace(
        steps=[*pipeline.steps, step],
        outputs={**pipeline.outputs, **outputs},
        tensor_model_outputs={**pipeline.tensor_model_outputs, **(outputs if in_tensor_model else {})},
    )


def _detections(pipeline: Pipeline, *others: str) -> dict[str, str]:
    return {name: pipeline.outputs[name].source for name in (COUNT, BOXES, *others)}
