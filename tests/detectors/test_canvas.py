"""A photo reaches the network as the detector's own framework prepares it."""

import contextlib
import itertools

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from transformers import DetrImageProcessor
from transformers.image_transforms import get_size_with_aspect_ratio

from boxsieve.detectors import detr
from boxsieve.detectors.sources import torchvision_models
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.canvas_config import canvas_parameters
from boxsieve.steps.normalizer import Normalizer, ScaledPhoto
from tests import emulator
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import export
from tests.detectors.samples import as_request, channels_first, encode, photo
from tests.detectors.test_fused import edited
from tests.detectors.test_preprocess import preprocess
from tests.detectors.tiny_detectors import HEIGHT, WIDTH
from tests.serving.live import assert_same

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GREY_LEVEL = 1 / 255 / min(STD)
SIZES = [(640, 427), (427, 640), (1920, 1080), (500, 500), (2666, 1600), (333, 1001), (1334, 300), (97, 61)]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


def on_canvas(canvas, image):
    """Return the part of the network's input that the photo covers, and check that the rest is 0."""
    answer = preprocess(encode(image, "BMP"), dims=canvas.shape, **canvas_parameters(canvas))
    images, (height, width) = answer["images"][0], answer["im_shape"][0].astype(int)
    assert not images[:, height:].any()
    assert not images[:, :, width:].any()
    return images[:, :height, :width]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_ultralytics_file_gets_its_letterbox_pixel_for_pixel(format, ultralytics, yolo_file, tmp_path):
    server = EmulatedServer(export(yolo_file, tmp_path / "models"))
    letterbox = ultralytics.data.augment.LetterBox
    sizes = [*SIZES, (WIDTH, HEIGHT), (2 * WIDTH, 2 * HEIGHT), (WIDTH, 31), (20, 30), (64, 1), (1, 64), (1, 1)]
    for image in [photo("coffee"), *itertools.starmap(noise, sizes)]:
        encoded = encode(image, format)
        expected = letterbox((HEIGHT, WIDTH), auto=False)(image=cv2.imdecode(np.frombuffer(encoded, np.uint8), 1))

        images = server.ask("yolo_preprocess", as_request(encoded))["images"]

        np.testing.assert_array_equal(images[0], channels_first(expected[..., ::-1]), str(image.size))


@pytest.mark.parametrize("size", SIZES)
def test_faster_rcnn_follows_torchvisions_transform_within_rounding(size):
    image, canvas = noise(*size), torchvision_models.canvas_for(Source())
    batch, _ = GeneralizedRCNNTransform(800, 1333, MEAN, STD).eval()([torch.from_numpy(channels_first(image))])
    ((height, width),) = batch.image_sizes

    assert canvas.size_around([canvas.place(*size)]) == batch.tensors.shape[:1:-1]
    np.testing.assert_allclose(on_canvas(canvas, image), batch.tensors[0, :, :height, :width], atol=GREY_LEVEL)


@pytest.mark.parametrize("size", SIZES)
def test_detr_follows_its_processor_within_rounding(size):
    image, processor = noise(*size), DetrImageProcessor.from_pretrained(detr.HUB_MODEL, revision=detr.HUB_REVISION)
    expected = processor(image, return_tensors="pt")["pixel_values"][0]

    np.testing.assert_allclose(on_canvas(detr.canvas_for(Source()), image), expected, atol=1.01 * GREY_LEVEL)


def test_any_photo_gets_detrs_size():
    canvas = detr.canvas_for(Source())
    for width, height in np.random.default_rng(0).integers(200, 5000, (20_000, 2)).tolist():
        assert canvas.place(width, height)[:1:-1] == get_size_with_aspect_ratio((height, width), 800, 1333)


@pytest.mark.parametrize("family", [detr, torchvision_models])
def test_photos_run_in_few_shapes_which_the_largest_bounds(family):
    canvas = family.canvas_for(Source())
    photos = np.exp(np.random.default_rng(0).uniform(0, 9, (5000, 2))).astype(int).tolist()

    sizes = {canvas.size_around([canvas.place(*each)]) for each in photos}

    assert 50 < len(sizes) <= 120
    assert max(map(np.prod, sizes)) == np.prod(canvas.largest_size)


def test_any_photo_gets_ultralytics_rectangle_and_its_way_back(ultralytics):
    canvas, letterbox = Canvas(640, 640, stride=32), ultralytics.data.augment.LetterBox(640, auto=True)
    for width, height in [(1999, 1501), *np.random.default_rng(0).integers(20, 4000, (2000, 2)).tolist()]:
        theirs = letterbox.get_params({"img": np.broadcast_to(0, (height, width))})
        placement, transform = canvas.place(width, height), canvas.transform_to_photo(width, height)
        size = canvas.size_around([placement])
        box = np.array([[0.4, 0.4, 0.6, 0.6]]) * (size * 2)
        expected = ultralytics.utils.ops.scale_boxes(size[::-1], box.copy(), (height, width))

        assert placement == (theirs["left"], theirs["top"], *theirs["new_unpad"])
        assert size == (sum(placement[::2]) + theirs["right"], sum(placement[1::2]) + theirs["bottom"])
        ours = box * (transform[:2] * 2) + transform[2:] * 2
        np.testing.assert_allclose(ours.clip(0, (width, height) * 2), expected, atol=1e-6)


def test_the_filter_can_be_chosen(yolo_file, tmp_path):
    image = noise(3 * WIDTH, 3 * HEIGHT)
    server = EmulatedServer(export(yolo_file, tmp_path / "models", "--filter", "pillow"))

    images = server.ask("yolo_preprocess", as_request(encode(image)))["images"]

    np.testing.assert_array_equal(images[0], channels_first(image.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)))
    assert detr.canvas_for(Source(filter="opencv")).filter == "opencv"


@pytest.mark.parametrize("data_type", ["TYPE_FP32", "TYPE_FP16", "TYPE_UINT8"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("settings", [{"channel_order": "bgr", "pad_value": 114}, {"resize": "pad"}])
def test_both_sides_normalise_to_the_same_bits(data_type, channels_last, settings, device):
    values = {"pixel_range": 255} if data_type == "TYPE_UINT8" else {"mean": MEAN, "std": STD}
    settings = settings | values | {"data_type": data_type, "channels_last": channels_last, "filter": "opencv"}
    settings["dims"] = (20, 300, 3) if channels_last else (3, 20, 300)
    images = [noise(300, 7), noise(11, 20)]
    expected = np.zeros((2, 20, 300, 3))
    mean, std = (0, 1 / 255) if data_type == "TYPE_UINT8" else (np.array(MEAN), np.array(STD))
    if "pad_value" in settings:
        expected[:] = (114 / 255 - mean) / std
        expected[0, 6:13], expected[1, :, 144:155] = ((np.array(x)[..., ::-1] / 255 - mean) / std for x in images)
    else:
        expected[0, :7], expected[1, :, :11] = ((np.array(x) / 255 - mean) / std for x in images)

    with emulator.install() if device.name == "emulated" else contextlib.nullcontext():
        answer = preprocess(*map(encode, images), device_id=None if device.name == "cpu" else 0, **settings)

    actual = device.download(answer["images"])
    expected = expected.round() if data_type == "TYPE_UINT8" else expected
    np.testing.assert_array_equal(
        actual, (expected if channels_last else np.moveaxis(expected, 3, 1)).astype(actual.dtype)
    )


@pytest.mark.parametrize("mean", [0, *(level / 255 for level in (51, 114, 127))])
def test_the_cpu_gives_the_tables_bits_where_a_line_would_miss_them(mean):
    canvas = Canvas(1, 256, mean=(mean,) * 3, std=STD)
    pixels = np.arange(256, dtype=np.uint8).repeat(4).reshape(1, 256, 4)

    (images,) = Normalizer(canvas, None).normalize([[ScaledPhoto(pixels, canvas.place(256, 1))]])

    assert images.tobytes() == canvas.value_table()[:, :256].tobytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"canvas_placement": np.int32([[0, 1, WIDTH, HEIGHT, 0]])}, "canvas_placement: expected an area within"),
        ({"canvas_placement": np.int32([[-1, 0, 5, 5, 0]])}, "canvas_placement: expected an area within"),
        ({"canvas_placement": np.int32([[9, 0, -5, 5, 0]])}, "canvas_placement: expected an area within"),
        ({"canvas_placement": np.int32([[0, 0, WIDTH, HEIGHT, 0]])}, "of at most scaled_pixels' size"),
        ({"canvas_placement": None}, "expected either images, or .* got scaled_pixels"),
        ({"images": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}, "expected either images, or"),
    ],
)
def test_a_network_takes_pixels_or_its_own_tensor(change, cause, yolo_file, tmp_path):
    server = EmulatedServer(export(yolo_file, tmp_path / "models"))
    prepared = server.ask("yolo_preprocess", as_request(encode(photo("astronaut"))))
    pixels = {name: prepared[name] for name in ("scaled_pixels", "canvas_placement")}

    assert_same(server.ask("yolo_network", pixels), server.ask("yolo_network", {"images": prepared["images"]}))
    assert set(server.configs["yolo"].ensemble_scheduling.step[1].input_map) == set(pixels)
    with pytest.raises(ValueError, match=cause):
        server.ask("yolo_network", {name: x for name, x in (pixels | change).items() if x is not None})


@pytest.mark.parametrize("model", ["yolo_preprocess", "yolo_network"])
@pytest.mark.parametrize("edit", [('"bgr"', '"rgb"'), ('"114"', '"0"'), ("0.25", "0.5")])
def test_an_edit_to_one_of_the_canvas_two_configs_is_refused(model, edit, yolo_file, tmp_path):
    repository = export(yolo_file, tmp_path / "models", "--channel-order", "bgr", "--mean", 0.25, 0, 0)
    edited(repository, tmp_path / "edited", model, edit)
    server = EmulatedServer(tmp_path / "edited")
    prepared = server.ask("yolo_preprocess", as_request(encode(photo("astronaut"))))

    with pytest.raises(ValueError, match="prepared for another canvas"):
        server.ask("yolo_network", {name: prepared[name] for name in ("scaled_pixels", "canvas_placement")})
