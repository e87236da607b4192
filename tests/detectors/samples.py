"""Photos, and plain references for putting them on a canvas."""

import io

import cv2
import numpy as np
import skimage.data
from PIL import Image


def photo(name, width=None, height=None):
    image = Image.fromarray(getattr(skimage.data, name)())
    return image.resize((width, height)) if width else image


def scaled(image, width, height):
    """As the default filter does."""
    return Image.fromarray(cv2.resize(np.asarray(image), (width, height)))


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_request(*encoded):
    return {"image": np.array(encoded, dtype=object).reshape(-1, 1)}


def channels_first(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


def detections_of(answer, row=0):
    """Return one image's boxes, scores and classes, without padding."""
    count = answer["num_detections"][row, 0]
    return tuple(answer[f"detection_{name}"][row, :count] for name in ("boxes", "scores", "classes"))


def assert_same_detections(actual, expected, box_tolerance=0.01):
    """The same set. Two runtimes round differently, so scores that are nearly equal may come in either order."""
    (boxes, scores, classes), (expected_boxes, expected_scores, expected_classes) = (
        map(np.asarray, each) for each in (actual, expected)
    )
    assert len(scores) == len(expected_scores) > 0
    assert (np.diff(scores) <= 0).all()
    distances = np.abs(boxes[:, None] - expected_boxes[None]).max(-1) + np.abs(scores[:, None] - expected_scores[None])
    partners = np.where(classes[:, None] == expected_classes[None], distances, np.inf).argmin(1)
    assert sorted(partners) == list(range(len(scores)))
    np.testing.assert_array_equal(classes, expected_classes[partners])
    np.testing.assert_allclose(scores, expected_scores[partners], atol=1e-3)
    np.testing.assert_allclose(boxes, expected_boxes[partners], atol=box_tolerance)
