import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from boxsieve.configs.config_text import parameter_text
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests.detectors.repositories import ROOT
from tests.detectors.samples import as_request, channels_first, encode, photo

COLOUR = photo("coffee", 96, 64)
GREY = COLOUR.convert("L")
GREY_16 = np.asarray(GREY).astype(np.uint16) * 257
PALETTE = COLOUR.quantize()
RED = Image.new("RGB", (40, 10), (255, 51, 0))


def make_step(dims=(3, 64, 96), data_type="TYPE_FP32", device_id=None, **parameters):
    config = ModelConfig(
        "preprocess",
        {name: parameter_text(value) for name, value in ({"operator": "preprocess"} | parameters).items()},
        inputs={"image": TensorConfig("TYPE_STRING", (1,))},
        outputs={"images": TensorConfig(data_type, dims)},
        max_batch_size=4,
        device_id=device_id,
    )
    return Model(config, Totals(), print)


def preprocess(*encoded, **settings):
    (answer,) = make_step(**settings).execute([Request(as_request(*encoded), {})])
    return answer


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def png_of_size(width, height):
    """A header that claims a size, and no pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


SAVED_AS = {
    "progressive JPEG": (encode(COLOUR, "JPEG", progressive=True, quality=98, subsampling=0), COLOUR, 2),
    "CMYK JPEG": (encode(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR, 2),
    "grey JPEG": (encode(GREY, "JPEG", quality=98), GREY, 2),
    "PNG with alpha": (encode(COLOUR.convert("RGBA")), COLOUR, 0),
    "grey PNG with alpha": (encode(GREY.convert("LA")), GREY, 0),
    "palette PNG": (encode(PALETTE), PALETTE, 0),
    "16-bit PNG": (encode(Image.fromarray(GREY_16)), GREY, 0),
    "16-bit big-endian TIFF": (encode(Image.fromarray(GREY_16.astype(">u2")), "TIFF"), GREY, 0),
    "LZW TIFF": (encode(COLOUR, "TIFF", compression="tiff_lzw"), COLOUR, 0),
    "WebP": (encode(COLOUR, "WEBP", lossless=True), COLOUR, 0),
    "BMP": (encode(COLOUR, "BMP"), COLOUR, 0),
    "animated GIF": (encode(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE, 0),
    "AVIF": (encode(COLOUR, "AVIF", quality=100, subsampling="4:4:4"), COLOUR, 2),
}


@pytest.mark.parametrize("filter", ["pillow", "opencv"])
@pytest.mark.parametrize("kind", SAVED_AS)
def test_every_format_gives_the_picture(kind, filter):
    encoded, picture, mean_error = SAVED_AS[kind]

    pixels = preprocess(encoded, filter=filter)["images"][0]

    assert np.abs(pixels - channels_first(picture.convert("RGB"))).mean() * 255 <= mean_error + 1e-4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, Image.Transpose.ROTATE_180), (5, Image.Transpose.TRANSPOSE), (6, Image.Transpose.ROTATE_90)],
)
@pytest.mark.parametrize("filter", ["pillow", "opencv"])
def test_a_turned_photo_is_taken_as_a_viewer_shows_it(format, orientation, stored, filter):
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})

    answer = preprocess(encode(COLOUR.transpose(stored), format, exif=oriented(orientation), **options), filter=filter)

    assert answer["output_size"].tolist() == [[64, 96]]
    assert np.abs(answer["images"][0] - channels_first(COLOUR)).mean() * 255 < 2


def test_transparent_pixels_are_white_whatever_they_hide():
    hidden = COLOUR.convert("RGBA")
    hidden.putalpha(0)

    assert (preprocess(encode(hidden))["images"] == 1).all()


@pytest.mark.parametrize(
    ("settings", "area", "transform"),
    [
        ({"resize": "letterbox"}, (22, 42, 0, 80), [0.5, 0.5, 0, -11]),
        ({"resize": "pad"}, (0, 20, 0, 80), [0.5, 0.5, 0, 0]),
        ({"resize": "pad", "short_edge": 5}, (0, 5, 0, 20), [2, 2, 0, 0]),
        ({"resize": "stretch"}, (0, 64, 0, 80), [0.5, 10 / 64, 0, 0]),
        ({"resize": "letterbox", "normalized_boxes": True}, (22, 42, 0, 80), [40, 32, 0, -11]),
    ],
)
def test_placement_and_the_way_back(settings, area, transform):
    top, bottom, left, right = area
    expected = np.full((3, 64, 80), 0.4)
    expected[:, top:bottom, left:right] = np.reshape([1, 0.2, 0], (3, 1, 1))

    answer = preprocess(encode(RED), dims=(3, 64, 80), pad_value=102, **settings)

    np.testing.assert_allclose(answer["images"][0], expected, atol=1e-6)
    assert answer["output_transform"].tolist() == [transform]
    assert answer["im_shape"].tolist() == [[bottom - top, right - left]]
    assert answer["output_size"].tolist() == [[10, 40]]


def test_mean_and_std_are_in_the_tensors_channel_order_and_padding_is_zero_after_them():
    settings = {"channel_order": "bgr", "pixel_range": 255, "mean": [10, 1, 55], "std": [2, 5, 100], "resize": "pad"}

    images = preprocess(encode(RED), dims=(8, 8, 3), data_type="TYPE_FP16", channels_last=True, **settings)["images"]

    assert images.dtype == np.float16
    assert (images[0, :2] == [-5, 10, 2]).all()
    assert not images[0, 2:].any()


def test_yoloxs_boxes_go_back_by_its_one_ratio():
    canvas = Canvas(416, 416, "pad", rounding="yolox")

    assert canvas.place(4000, 2672) == (0, 0, 416, 277)
    assert canvas.transform_to_photo(4000, 2672) == pytest.approx((4000 / 416, 4000 / 416, 0, 0))


def test_the_cubic_filter_is_opencvs():
    expected = cv2.resize(np.asarray(COLOUR), (50, 70), interpolation=cv2.INTER_CUBIC)

    images = preprocess(encode(COLOUR), dims=(3, 70, 50), resize="stretch", filter="cubic")["images"]

    np.testing.assert_allclose(images[0], channels_first(expected), atol=1e-6)


@pytest.mark.parametrize(("resize", "top"), [("pad", 0), ("letterbox", 6)])
def test_with_a_stride_a_photo_is_padded_only_to_its_multiples(resize, top):
    settings = {"dims": (3, -1, -1), "canvas_size": [80, 80], "stride": 16, "resize": resize}

    images = preprocess(encode(RED), encode(RED), **settings)["images"]

    assert images.shape == (2, 3, 32, 80)
    assert np.flatnonzero(images[0, 0, :, 0]).tolist() == list(range(top, top + 20))
    assert "run at 80 x 32 and 80 x 64" in str(preprocess(encode(RED), encode(COLOUR), **settings))


def test_a_sliver_keeps_one_row():
    assert preprocess(encode(Image.new("RGB", (5000, 1))))["im_shape"].tolist() == [[1, 96]]


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (b"", "not a photo"),
        (b"hello", "not a photo"),
        (encode(COLOUR, "EPS"), "not a photo"),
        (encode(COLOUR, "JPEG")[:1200], "truncated"),
        (encode(COLOUR)[:4000], "truncated"),
        (encode(COLOUR.convert("F"), "TIFF"), "32-bit"),
        (png_of_size(300, 300), "300 x 300 has 90,000 pixels, over this model's limit_photo_pixels of 10,000"),
        (encode(COLOUR) + bytes(50_000), "over this model's limit_photo_bytes of 50,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_photo_fails_its_own_request_and_is_named(encoded, cause):
    good = encode(COLOUR)
    requests = [Request(as_request(*photos), {}) for photos in ([good], [good, encoded], [good])]

    first, refused, last = make_step(limit_photo_pixels=10_000, limit_photo_bytes=50_000).execute(requests)

    assert isinstance(refused, ValueError)
    assert str(refused).startswith("image[1]: ")
    assert cause in str(refused)
    for answer in (first, last):
        np.testing.assert_allclose(answer["images"][0], channels_first(COLOUR), atol=1e-6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(format):
    step, whole = make_step(limit_photo_pixels=10**6), np.frombuffer(encode(COLOUR, format, exif=oriented(6)), np.uint8)
    random = np.random.default_rng(0)
    requests = []
    for _ in range(100):
        damaged = whole[: random.choice([len(whole), random.integers(200, len(whole))])].copy()
        damaged[random.integers(200, size=3)] = random.integers(256, size=3)
        requests.append(Request(as_request(damaged.tobytes()), {}))

    refusals = [answer for answer in step.execute(requests) if not isinstance(answer, dict)]

    assert refusals
    assert all(isinstance(each, ValueError) and str(each).startswith("image: ") for each in refusals)


def test_a_huge_photo_is_refused_without_the_memory_for_it():
    script = """
import re, resource
from tests.detectors.test_preprocess import *
step = make_step()
step.execute([Request(as_request(encode(COLOUR)), {})])
in_use = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (in_use + (200 << 20),) * 2)
for side in (12_000, 60_000):
    print(step.execute([Request(as_request(png_of_size(side, side)), {})])[0])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)

    large, huge = result.stdout.splitlines()
    assert all("over this model's limit_photo_pixels of 120,000,000" in each for each in (large, huge))


def test_a_sliver_of_very_many_rows_is_refused():
    assert "expected sides of at most 1,048,576 pixels" in str(preprocess(png_of_size(1, 100_000_000)))


def test_the_step_changes_no_setting_of_its_process():
    """Export's trial runs it in the caller's. Pillow keeps a photo this large in several pieces there."""

    def settings():
        return Image.MAX_IMAGE_PIXELS, Image.core.get_use_block_allocator(), cv2.getNumThreads()

    before, large = settings(), COLOUR.resize((2600, 1700), Image.Resampling.NEAREST)

    images = preprocess(encode(large, "BMP"), resize="stretch", filter="opencv", limit_photo_pixels=10**9)["images"]

    assert settings() == before
    np.testing.assert_allclose(images[0], channels_first(cv2.resize(np.asarray(large), (96, 64))), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resize": "crop"}, "parameter 'resize': expected one of letterbox, pad, stretch"),
        ({"std": [1, 0, 1]}, "std: expected three positive numbers"),
        ({"dims": (3, -1, -1)}, "size: expected a positive height and width"),
        ({"dims": (64, 96, 3)}, "output 'images': expected"),
        ({"data_type": "TYPE_UINT8"}, "a uint8 tensor holds plain pixels"),
    ],
)
def test_a_bad_config_fails_the_load(settings, cause):
    with pytest.raises(ValueError, match=cause):
        make_step(**settings)
