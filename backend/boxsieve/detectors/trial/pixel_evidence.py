"""What a network's answers say against the range of values that its pixels were given in.

A trained detector finds the same things in a photo and in its mirror image, unless that range is grossly wrong.
Finding little is no evidence by itself, so the other usual range must do clearly better.
"""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from boxsieve.client.detections import Detection
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.trial.local_model import LocalModel, best_of

# Trained detectors agreed by at most 0.28 with a grossly wrong range, and by 0.66 or more on the astronaut with theirs.
_DISAGREES, _AGREES = 0.35, 0.55
_CONFIDENT = 0.5
_BYTE_LIKE_SPAN = 16  # between ImageNet's values, which span less than 5, and those of bytes
_LONGEST_SIDE = 1600


def about_pixels(photo: Image.Image, pipeline: Pipeline, model: LocalModel) -> str | None:
    """Return a contradiction, with its likely cause."""
    canvas, network = pipeline.canvas, pipeline.steps[0]
    if canvas.dtype == "uint8" or not (isinstance(network, GraphStep) and network.from_file):
        return None
    photo = ImageOps.contain(photo, (_LONGEST_SIDE,) * 2) if max(photo.size) > _LONGEST_SIDE else photo
    if (stated := _agreement(_found(model, photo), _found_in_mirror(model, photo))) > _DISAGREES:
        return None
    pixel_range = 1 if canvas.pixel_range / min(canvas.std) > _BYTE_LIKE_SPAN else 255
    plain = {"mean": (0.0,) * canvas.channels, "std": (1.0,) * canvas.channels}
    other = model.on_canvas(replace(canvas, pixel_range=pixel_range, **plain))  # type: ignore[arg-type]
    found = _found(other, photo)
    if not found or found[0].score < _CONFIDENT:
        return None
    agreement = _agreement(found, _found_in_mirror(other, photo))
    # A network that is not trained, or is saturated, gives the same boxes whatever it sees.
    if agreement < _AGREES or _agreement(found, _found(other, Image.new("RGB", photo.size, "grey"))) > _DISAGREES:
        return None
    return (
        f"its detections and those in the mirror image agree by only {stated:.2f}, but by {agreement:.2f} with values "
        f"from 0 to {pixel_range}. So the network takes other values than it was given: pass the recipe that it was "
        "trained with, by --preprocess, or by --pixel-range, --mean and --std"
    )


def _found(model: LocalModel, photo: Image.Image) -> Sequence[Detection]:
    file = io.BytesIO()
    photo.convert("RGB").save(file, "BMP")
    return best_of(model.detect(file.getvalue(), "a photo's mirror image")[0])


def _found_in_mirror(model: LocalModel, photo: Image.Image) -> Sequence[Detection]:
    width = photo.width
    return [
        x._replace(box=[width - x.box[2], x.box[1], width - x.box[0], x.box[3]])
        for x in _found(model, ImageOps.mirror(photo))
    ]


def _agreement(first: Sequence[Detection], second: Sequence[Detection]) -> float:
    """Return each box's best IoU with the other side, averaged by score. A mirror may change its class."""
    if not first or not second:
        return 0
    a, b = np.array([x.box for x in first])[:, None], np.array([x.box for x in second])[None]
    common = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - common
    overlaps = np.divide(common, union, out=np.zeros_like(common), where=union > 0)
    scores = np.array([x.score for x in (*first, *second)])
    return float(np.r_[overlaps.max(1), overlaps.max(0)] @ scores / scores.sum()) if scores.sum() > 0 else 0
