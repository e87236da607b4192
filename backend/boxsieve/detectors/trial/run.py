"""The trial run: from sample photos to a report, a picture, and perhaps a refusal."""

import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from boxsieve.client.detections import Detection
from boxsieve.client.drawing import draw_detections
from boxsieve.core.drawn_files import TRIAL_MARK, is_free_for_trial
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import replacing
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.runtimes.base import Runtime
from boxsieve.detectors.trial.box_evidence import about_boxes
from boxsieve.detectors.trial.candidates import Candidates
from boxsieve.detectors.trial.local_model import LocalModel, best_of
from boxsieve.detectors.trial.pixel_evidence import about_pixels
from boxsieve.detectors.trial.references import references_of
from boxsieve.detectors.trial.score_evidence import about_scores
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.reading import decode_photo, open_photo
from boxsieve.steps.plan_reference import PlanReference

OWN_PHOTO = Path(__file__).with_name("astronaut.jpg")
_OWN_NAME = "a photo of an astronaut"


class Sample(NamedTuple):
    name: str
    encoded: bytes
    photo: Image.Image


class Trial(NamedTuple):
    samples: Sequence[Sample]
    picture: Path | None  # of the first sample
    trust_layout: bool

    @classmethod
    def of(cls, photos: Sequence[Path], picture: Path | None, trust_layout: bool, out: Path) -> "Trial":
        """Refuse bad paths now, before the slow part."""
        if picture is not None:
            _check_picture(picture, photos, out)
        samples = [_read(path, str(path)) for path in photos] or [_read(OWN_PHOTO, _OWN_NAME)]
        return cls(samples, picture, trust_layout)

    def run(
        self, pipeline: Pipeline, name: str, runtime: Runtime, fp16: bool, report: Callable[[str], None]
    ) -> list[PlanReference]:
        """Try the graphs as the runtime gets them. If it is a GPU's, return a reference for each."""
        report("Trying it on the CPU. The first time, that compiles the engine, which can take a minute")
        with tempfile.TemporaryDirectory(prefix="boxsieve-trial-") as folder:
            model = LocalModel(pipeline, name, Path(folder), lambda step: runtime.tried_step(step, fp16))
            references = []
            if runtime.on_gpu:  # a reference holds its photo's pixels, so that is never one of the user's
                references = references_of(pipeline, model.tensors(OWN_PHOTO.read_bytes(), _OWN_NAME), runtime, fp16)
            for index, sample in enumerate(self.samples):
                detections, candidates = model.detect(sample.encoded, sample.name)
                best = best_of(detections)
                report(_in_words(sample.name, len(detections), best))
                if self.picture is not None and index == 0:
                    _draw(sample.photo, best, self.picture)
                    report(f"  drawn in {self.picture}")
                doubt = candidates and _doubt(candidates, pipeline, model, sample)
                doubt = doubt or about_pixels(sample.photo, pipeline, model)
                if doubt and self.trust_layout:
                    report(f"Warning: {doubt}")
                elif doubt:
                    raise BoxsieveError(
                        f"on {sample.name}, {doubt}.\nIf the detections above are right, add --trust-layout."
                    )
        return references


def _doubt(candidates: Candidates, pipeline: Pipeline, model: LocalModel, sample: Sample) -> str | None:
    def boxes_in_another_photo() -> np.ndarray:
        other, file = ImageOps.invert(sample.photo.rotate(180)), io.BytesIO()
        other.save(file, "JPEG")
        _, candidates = model.detect(file.getvalue(), sample.name)
        assert candidates is not None
        return candidates.boxes

    return about_boxes(candidates, pipeline, boxes_in_another_photo) or about_scores(candidates, pipeline.claims)


def _check_picture(picture: Path, photos: Sequence[Path], out: Path) -> None:
    if Image.registered_extensions().get(picture.suffix.lower()) not in Image.SAVE:
        raise BoxsieveError(f"--draw: expected the name of a picture, such as trial.jpg, got {picture}")
    if picture.resolve() in [photo.resolve() for photo in photos]:
        raise BoxsieveError(f"--draw: {picture} is a sample photo, so choose another name")
    if picture.resolve().is_relative_to(out.resolve()):
        raise BoxsieveError(f"--draw: expected a file outside {out}, which holds only models, got {picture}")
    if not is_free_for_trial(picture):
        raise BoxsieveError(
            f"--draw: {picture} exists, and is not a picture of an earlier trial: remove it, or choose another name. "
            "To try the detector on a photo, give that with --sample"
        )


def _read(path: Path, name: str) -> Sample:
    limits = PhotoLimits()
    try:
        with path.open("rb") as file:
            encoded = file.read(limits.photo_bytes + 1)
        limits.check_bytes(name, len(encoded))
        header = open_photo(io.BytesIO(encoded), name)
        limits.check_pixels(name, *header.size)
        return Sample(name, encoded, decode_photo(header, name))
    except (ValueError, OSError) as error:
        raise BoxsieveError(f"--sample: {error}") from error


def _in_words(name: str, count: int, best: Sequence[Detection]) -> str:
    if not best:
        return f"It finds nothing in {name}. To see it work, give a photo of its objects with --sample"
    width = max(len(each.label) for each in best)
    lines = [f"  {x.label:<{width}}  {x.score:.2f}  [{', '.join(f'{value:z.0f}' for value in x.box)}]" for x in best]
    return "\n".join([f"Detections in {name}{f', the best of {count}' if count > len(best) else ''}:", *lines])


def _draw(photo: Image.Image, detections: Sequence[Detection], path: Path) -> None:
    picture, file = photo.copy(), io.BytesIO()
    draw_detections(picture, detections)
    picture.save(file, Image.registered_extensions()[path.suffix.lower()])
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as new:
        new.write_bytes(file.getvalue() + TRIAL_MARK)
