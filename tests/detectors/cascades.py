"""Networks to attach, and cropping and running them by hand."""

import contextlib
import functools
import math
import tempfile
import warnings
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from torch import nn

from tests.detectors.repositories import ROOT, check_repository, run

PAGE = ROOT / "docs" / "production.md"
SIDES = 24, 16  # height and width
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def tiny_classifier(channels=3):
    """Every pixel's place counts, so a crop that is off by one gives other values."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        layers = nn.Conv2d(channels, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 6 * 4, 5)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def attach(repository, name, network, attribute, *flags):
    assert run("attach", repository, name, network, "--as", attribute, *flags) == 0
    check_repository(repository)


def on_the_page(language, holding):
    blocks = PAGE.read_text(encoding="utf-8").split(f"```{language}\n")[1:]
    (block,) = (code for each in blocks if holding in (code := each.partition("```")[0]))
    return block


@functools.cache
def _trained():
    folder = tempfile.TemporaryDirectory()
    with contextlib.chdir(folder.name), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(on_the_page("python", "timm"), {})
    return folder


def trained_classifier():
    """Return ResNet-18 and its class names, as the manual writes them."""
    return Path(_trained().name, "resnet18.onnx"), Path(_trained().name, "imagenet.txt")


def cut(image, box, margin=0):
    left, right = (min(max(float(x), 0), image.width) for x in box[::2])
    top, bottom = (min(max(float(y), 0), image.height) for y in box[1::2])
    across, down = margin * (right - left), margin * (bottom - top)
    start = max(math.floor(left - across), 0), max(math.floor(top - down), 0)
    return image.crop(
        (*start, min(math.ceil(right + across), image.width), min(math.ceil(bottom + down), image.height))
    )


def as_imagenet(crop, sides=SIDES):
    return ((cv2.resize(np.asarray(crop), sides[::-1]) / np.float32(255) - MEAN) / STD).transpose(2, 0, 1)


def by_hand(network, image, answer, row=0, *, classes=None, margin=0, prepare=as_imagenet):
    """Return what `detection_X` must hold for one image of an answer, and how many crops that takes."""
    session = onnxruntime.InferenceSession(network)
    (name,), count = (each.name for each in session.get_inputs()), 0

    def values_of(crop):
        return session.run(None, {name: prepare(crop)[None]})[0].ravel()

    expected = np.zeros((answer["detection_boxes"].shape[1], values_of(image).size), np.float32)
    for index in range(answer["num_detections"][row, 0]):
        crop = cut(image, answer["detection_boxes"][row, index], margin)
        if (classes is None or answer["detection_classes"][row, index] in classes) and crop.width and crop.height:
            expected[index], count = values_of(crop), count + 1
    return expected, count
