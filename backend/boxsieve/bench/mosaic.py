"""Photos laid side by side, as a large photo with small objects whose places are known."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from boxsieve.client import Client

SIDE, COLUMNS = 416, 5
SURE_SCORE, SCORE = 0.5, 0.3  # of an object in its own photo, and of one found again
_SAME_OBJECT = 0.5


class Mosaic(NamedTuple):
    """`boxes` and `class_ids` are what the detector is sure of in the single photos, in the mosaic's pixels."""

    pixels: np.ndarray
    boxes: np.ndarray
    class_ids: np.ndarray

    def times_found(self, boxes: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """For each object, how many of these have its class and an IoU over 0.5 with it."""
        own, other = self.boxes[:, None], boxes[None]
        sides = np.minimum(own[..., 2:], other[..., 2:]) - np.maximum(own[..., :2], other[..., :2])
        shared = sides.clip(0).prod(2)
        areas = (own[..., 2:] - own[..., :2]).prod(2) + (other[..., 2:] - other[..., :2]).prod(2)
        return ((shared > _SAME_OBJECT * (areas - shared)) & (self.class_ids[:, None] == class_ids)).sum(1)


def make_mosaic(client: Client, model: str, paths: Sequence[Path]) -> Mosaic:
    photos = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths]
    places = [(index % COLUMNS * SIDE, index // COLUMNS * SIDE) for index in range(len(photos))]
    mosaic = Image.new("RGB", (COLUMNS * SIDE, places[-1][1] + SIDE))
    for photo, place in zip(photos, places, strict=True):
        mosaic.paste(photo, place)
    found = list(client.detect_many(model, photos, score_threshold=SURE_SCORE))
    boxes = [each.boxes + np.tile(place, 2) for each, place in zip(found, places, strict=True)]
    return Mosaic(np.asarray(mosaic), np.concatenate(boxes), np.concatenate([each.class_ids for each in found]))
