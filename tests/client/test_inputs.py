"""What reaches the server of each form of photo."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from boxsieve.photos.reading import decode_photo, open_photo
from tests.client.stand_in import MODEL
from tests.detectors.samples import encode

NOISE = np.random.default_rng(0).integers(0, 255, (30, 41, 3), np.uint8)


@pytest.fixture(autouse=True)
def finding_nothing(stand_in):
    stand_in.finds = lambda pixels: []


def last_pixels(stand_in):
    return np.asarray(decode_photo(open_photo(io.BytesIO(stand_in.received[-1]), "sent"), "sent"))


def oriented(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(Image.fromarray(NOISE), format, exif=exif)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_file_travels_as_it_is_and_is_not_decoded(format, client, stand_in, tmp_path, monkeypatch):
    encoded, path = oriented(6, format), tmp_path / "photo"
    path.write_bytes(encoded)
    stand_in.before_answer = lambda context: monkeypatch.undo()  # the stand-in itself decodes

    with path.open("rb") as file:
        for photo in (path, str(path), encoded, bytearray(encoded), memoryview(encoded), file):
            monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
            found = client.detect(MODEL, photo)

            assert (found.width, found.height, stand_in.received[-1]) == (30, 41, encoded)


@pytest.mark.parametrize(
    "array",
    [NOISE, NOISE[::-1, ::2, ::-1], np.asfortranarray(NOISE), NOISE[:1, :1], np.broadcast_to(NOISE[0], (3, 41, 3))],
    ids=["plain", "strided", "by columns", "one pixel", "three rows"],
)
def test_an_array_arrives_whole(array, client, stand_in):
    found = client.detect(MODEL, array)

    np.testing.assert_array_equal(last_pixels(stand_in), array)
    assert (found.height, found.width) == array.shape[:2]


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"I", "F"}))
def test_an_image_of_any_mode_arrives_as_its_picture_and_is_left_alone(mode, client, stand_in):
    values = np.random.default_rng(1).bytes(4 * 41 * 30)
    image = Image.frombytes(mode, (41, 30), values)
    if mode in ("P", "PA"):
        image.putpalette(values[:768])
    before = image.tobytes()

    client.detect(MODEL, image)

    if mode.startswith("I;16"):
        expected = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        straight = image.convert("LA") if mode == "La" else image
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    else:
        expected = image
    np.testing.assert_array_equal(last_pixels(stand_in), expected.convert("RGB"))
    assert (image.mode, image.tobytes()) == (mode, before)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_opened_image_is_turned_as_its_file_is(orientation, format, client, stand_in):
    encoded = oriented(orientation, format)
    image, upright = Image.open(io.BytesIO(encoded)), ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))

    for photo in (image, image, upright):
        found = client.detect(MODEL, photo)

        np.testing.assert_array_equal(last_pixels(stand_in), upright)
        np.testing.assert_array_equal(found.draw(photo), upright)
    np.testing.assert_array_equal(ImageOps.exif_transpose(image), upright)


def test_pixels_are_compressed_only_to_get_under_the_limit_of_bytes(client, stand_in):
    plain = np.tile(NOISE[:1], (300, 1, 1))
    stand_in.parameters |= {"limit_photo_bytes": 1, "preprocess.limit_photo_bytes": 54 + 124 * 299}

    for rows, format in ((299, "BMP"), (300, "PNG")):
        client.detect(MODEL, plain[:rows])

        assert Image.open(io.BytesIO(stand_in.received[-1])).format == format
        np.testing.assert_array_equal(last_pixels(stand_in), plain[:rows])


@pytest.mark.parametrize(("limit", "value"), [("limit_photo_bytes", 1000), ("limit_photo_pixels", 30 * 41 - 1)])
def test_what_is_over_a_limit_is_not_sent(limit, value, client, stand_in, tmp_path):
    stand_in.parameters[limit] = value
    Image.fromarray(NOISE).save(tmp_path / "large.png")

    for photo, name in ((NOISE, "the photo"), (tmp_path / "large.png", "large.png")):
        with pytest.raises(ValueError, match=f"{name}: .* {limit} of {value:,}"):
            client.detect(MODEL, photo)
    assert not stand_in.received


def closed_image():
    with Image.open(io.BytesIO(oriented(1))) as image:
        return image


@pytest.mark.parametrize(
    ("photo", "kind", "cause"),
    [
        (NOISE / 255, TypeError, "uint8 .* got float64"),
        (NOISE.transpose(2, 0, 1), ValueError, r"got \[3, 30, 41\]: pass array.transpose\(1, 2, 0\)"),
        (NOISE[..., 0], ValueError, r"\[height,width,3\], got \[30, 41\]$"),
        (NOISE[None], ValueError, r"got \[1, 30, 41, 3\]$"),
        (NOISE[:0], ValueError, r"got \[0, 41, 3\]$"),
        (Image.new("RGB", (0, 4)), ValueError, "0 x 4"),
        (Image.new("F", (4, 4)), ValueError, "range is unknown"),
        (closed_image(), ValueError, "closed"),
        (b"", ValueError, "not a photo"),
        (None, TypeError, "got NoneType"),
        ([NOISE], TypeError, "got list"),
    ],
)
def test_a_wrong_photo_is_refused_with_its_cause(photo, kind, cause, client):
    with pytest.raises(kind, match=f"^the photo: .*{cause}"):
        client.detect(MODEL, photo)


@pytest.mark.parametrize(
    "keywords",
    [{"score_treshold": 0.5}, {"iou_threshold": 2}, {"max_detections": 1.5}, {"tile": 0}, {"tile": 64.0}]
    + [{"tile_overlap": each} for each in (-0.1, 1, float("nan"), "0.2")]
    + [{"in_flight": 0}],
    ids=str,
)
def test_a_wrong_keyword_is_raised_and_not_blamed_on_a_photo(keywords, client, stand_in):
    with pytest.raises((ValueError, TypeError), match=next(iter(keywords))):
        next(client.detect_many(MODEL, [NOISE], return_errors=True, **keywords))
    assert not stand_in.received


def test_only_given_parameters_are_sent(client, stand_in):
    client.detect(MODEL, NOISE, score_threshold=np.float32(0.25), iou_threshold=None, parameters={"own": "é"})

    assert stand_in.requests == [{"score_threshold": "0.25", "own": "é"}]


def test_drawing_on_another_photo_is_refused(client):
    with pytest.raises(ValueError, match="which is 41 x 30, got 30 x 41"):
        client.detect(MODEL, NOISE).draw(oriented(6))
