"""The trial of attached networks: each on a whole photo, and then all behind the detector."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.pipeline import Attachment, Pipeline
from boxsieve.detectors.runtimes.onnx_runtime import RUNTIME
from boxsieve.detectors.trial.references import runner
from boxsieve.detectors.trial.run import OWN_PHOTO, Sample
from boxsieve.detectors.writers import fused
from boxsieve.detectors.writers.files import write_models
from boxsieve.photos.scaling import SCALERS
from boxsieve.repository.manifest import Manifest
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import IMAGES
from boxsieve.steps.crops import CLASSES, VALUES
from boxsieve.steps.finish.base import COUNT
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ONWARD, ModelConfig
from boxsieve.steps.normalizer import Normalizer, ScaledPhoto
from boxsieve.steps.preprocess import INPUT
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals

_SHOWN = 5
_MODEL = "trial"


def try_attached(pipeline: Pipeline, samples: Sequence[Sample], report: Callable[[str], None]) -> None:
    """The pipeline's graphs are as they are served."""
    if not pipeline.attached:
        return
    for step, attachment in pipeline.attached:  # the detector may find none of its classes in the samples
        (values,) = runner(step.graph)(_as_crop(samples[0].photo, attachment.canvas))[VALUES]
        report(f"On all of {samples[0].name}, {_values_in_words(attachment, values, samples[0])}")
    with tempfile.TemporaryDirectory(prefix="boxsieve-trial-") as folder:
        model = _fused_model(pipeline, Path(folder))
        for sample in samples:
            request = Request({INPUT: np.array([[sample.encoded]], object)}, {"max_detections": _SHOWN})
            (answer,) = model.execute([request])
            if isinstance(answer, Exception):
                raise BoxsieveError(f"with its attached networks, the detector fails on {sample.name}: {answer}")
            report(
                f"On the best detections in {sample.name}:" if answer[COUNT] else f"Nothing is found in {sample.name}"
            )
            for row in range(answer[COUNT].item()):
                report(_detection_in_words(pipeline, answer, row, sample))


def reference_inputs(attachment: Attachment) -> dict[str, np.ndarray]:
    """A reference holds its photo's pixels, so that is never one of the user's."""
    with Image.open(OWN_PHOTO) as photo:
        return _as_crop(photo, attachment.canvas)


def _as_crop(photo: Image.Image, canvas: Canvas) -> dict[str, np.ndarray]:
    photo = photo.convert("L" if canvas.channels == 1 else "RGB").convert("RGB")
    placement = canvas.place(*photo.size)
    scaled = ScaledPhoto(SCALERS[canvas.filter]().scale(photo, placement.width, placement.height), placement)
    return {IMAGES: Normalizer(canvas, None).normalize([[scaled]])[0]}


def _fused_model(pipeline: Pipeline, folder: Path) -> Model:
    steps = [  # an ensemble's are stored with these
        step._replace(sources={key: source.removesuffix(ONWARD) for key, source in step.sources.items()})
        for step in pipeline.steps
    ]
    pipeline = pipeline._replace(steps=steps)
    write_models(folder, pipeline, Manifest(_MODEL, 1, RUNTIME.target, fused=True))
    config = ModelConfig.from_fields(fused.configs(pipeline, _MODEL, RUNTIME, 1)[0])
    try:
        return Model(replace(config, folder=folder / _MODEL), Totals(), print)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BoxsieveError(f"with its attached networks, the detector would not load: {error}") from error


def _detection_in_words(pipeline: Pipeline, answer: Mapping[str, np.ndarray], row: int, sample: Sample) -> str:
    class_id, score = answer[CLASSES][0, row].item(), answer["detection_scores"][0, row]
    results = (
        _values_in_words(attachment, answer[attachment.output][0, row], sample)
        for _, attachment in pipeline.attached
        if attachment.for_classes is None or class_id in attachment.for_classes
    )
    label = dict(enumerate(pipeline.class_names or ())).get(class_id, class_id)
    return "; ".join([f"  {label} {score:.2f}", *results])


def _values_in_words(attachment: Attachment, values: np.ndarray, sample: Sample) -> str:
    if not np.isfinite(values).all():
        advice = "check its preprocessing" + (", or attach it without --fp16" if attachment.fp16 else "")
        raise BoxsieveError(f"{attachment.source} gives values that are not finite on {sample.name}: {advice}")
    if attachment.class_names is None:
        return f"{attachment.name}: {len(values)} values from {values.min():.3g} to {values.max():.3g}"
    return f"{attachment.name}: {attachment.class_names[int(values.argmax())]} {values.max():.2f}"
