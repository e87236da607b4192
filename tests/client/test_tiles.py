"""Tiles' geometry and merging, with painted objects whose every pixel is known."""

import io
import itertools

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps
from pycocotools import mask as coco

from boxsieve.client import Detections
from boxsieve.client.inputs import read_photo
from boxsieve.client.merging import merge_views
from boxsieve.client.tiles import Crop, plan_views
from boxsieve.photos.limits import PhotoLimits
from tests.client.stand_in import MODEL, WHOLE_SCORE, paint
from tests.detectors.samples import encode

WIDTH, HEIGHT, TILE = 500, 331, 100
# Left, top, right and bottom. The first is larger than a tile, and only tiles show the others.
OBJECTS = [(120, 60, 360, 300), (200, 150, 218, 170), (90, 10, 110, 30), (0, 0, 12, 9), (482, 315, 500, 331)]


def scene():
    picture = Image.new("RGB", (WIDTH, HEIGHT))
    for number, (left, top, right, bottom) in enumerate(OBJECTS):
        ImageDraw.Draw(picture).rounded_rectangle((left, top, right - 1, bottom - 1), 3, paint(number))
    return picture


def test_each_object_is_found_once_and_whole_with_its_mask_and_points(client, stand_in):
    stand_in.further = ["keypoints", "corners", "masks"]
    pixels = np.asarray(scene())
    assert len(client.detect(MODEL, pixels)) == 1

    found = client.detect(MODEL, pixels, tile=TILE)

    assert sorted(found.boxes.tolist()) == sorted(map(list, OBJECTS))
    assert (found.width, found.height, found.labels) == (WIDTH, HEIGHT, ["ant"] * len(OBJECTS))
    assert (np.diff(found.scores) <= 0).all()
    for each, mask in zip(found, found.masks, strict=True):
        left, top, right, bottom = each.box
        np.testing.assert_array_equal(mask, (pixels == paint(OBJECTS.index(tuple(each.box)))).all(2))
        assert each.keypoints == [[left, bottom, 0.5]]
        assert each.corners == [[right, bottom], [right, top], [left, top], [left, bottom]]
    assert client.detect(MODEL, pixels, tile=TILE, max_detections=2).boxes.tolist() == found.boxes[:2].tolist()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_file_gives_the_tiles_of_its_upright_picture(orientation, client, stand_in):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 255, (23, 31, 4), np.uint8)
    encoded = encode(Image.fromarray(noise), exif=exif)
    stand_in.finds = lambda pixels: []

    client.detect(MODEL, encoded, tile=16)
    of_file, stand_in.received = sorted(stand_in.received), []
    client.detect(MODEL, ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))), tile=16)

    assert len(set(of_file)) == 7
    assert of_file == sorted(stand_in.received)


@pytest.mark.parametrize(("limit", "value"), [("limit_photo_pixels", 50_000), ("limit_photo_bytes", 150_000)])
def test_a_photo_over_the_models_limit_is_reduced_for_the_whole_view(limit, value, client, stand_in, tmp_path):
    stand_in.parameters[limit], stand_in.further = value, ["masks"]
    pixels = np.zeros((HEIGHT, WIDTH - 1, 3), np.uint8)
    pixels[60:, 120:] = paint(0)
    Image.fromarray(pixels).save(tmp_path / "large.bmp")

    found = client.detect(MODEL, tmp_path / "large.bmp", tile=TILE)

    assert max(Image.open(io.BytesIO(each)).size for each in stand_in.received) == (250, 166)
    assert found.boxes.tolist() == [[120, 60, WIDTH - 1, HEIGHT]]
    np.testing.assert_array_equal(found.masks[0], pixels[..., 2] > 0)


def test_a_photo_within_one_tile_is_sent_once_and_an_empty_one_has_empty_arrays(client, stand_in):
    stand_in.further, encoded = ["keypoints", "corners", "masks"], encode(Image.new("RGB", (40, 30)))
    client.detect(MODEL, encoded, tile=40)
    assert stand_in.received == [encoded]

    found = client.detect(MODEL, encoded, tile=20)

    shapes = [each.shape for each in (found.boxes, found.keypoints, found.corners, found.masks)]
    assert shapes == [(0, 4), (0, 1, 3), (0, 4, 2), (0, 30, 40)]
    assert (list(found), len(found.to_supervision())) == ([], 0)


def test_too_many_tiles_are_refused(client, stand_in):
    with pytest.raises(ValueError, match="165,500 tiles are over the limit of 20,000"):
        client.detect(MODEL, scene(), tile=1)
    assert not stand_in.received


def test_tiles_cover_the_photo_with_at_least_the_overlap():
    random = np.random.default_rng(0)
    for _ in range(300):
        width, tile, overlap = int(random.integers(1, 3000)), int(random.integers(10, 700)), random.random() * 0.9
        whole, *tiles = plan_views(read_photo(Image.new("1", (width, 7)), ""), tile, overlap, PhotoLimits())

        assert whole == Crop(0, 0, width, 7)
        assert (tiles[0].left, tiles[-1].right, {each.size for each in tiles}) == (0, width, {(min(tile, width), 7)})
        assert all(round(tile * overlap) <= a.right - b.left < tile for a, b in itertools.pairwise(tiles))


def detections(view, boxes, scores, class_ids=None, **further):
    class_ids = np.int32(class_ids or [0] * len(scores))
    boxes = np.float32(boxes).reshape(-1, 4)
    return Detections(*view.size, boxes, np.float32(scores), class_ids, list(map(str, class_ids)), **further)


def test_any_mask_lands_on_its_pixels():
    random = np.random.default_rng(0)
    for _ in range(300):
        (width, height), factor = random.integers(1, 12, 2).tolist(), int(random.integers(1, 4))
        left, top = (0, 0) if factor > 1 else (int(random.integers(width)), int(random.integers(height)))
        right, bottom = (width, height) if factor > 1 else random.integers((left, top), (width, height)) + 1
        view = Crop(left, top, int(right), int(bottom), factor)
        mask = random.random(view.size[::-1]) < random.choice([0, 0.2, 0.9, 1])
        expected = np.zeros((height, width), np.uint8, order="F")
        expected[top:bottom, left:right] = mask.repeat(factor, 0).repeat(factor, 1)[: bottom - top, : right - left]
        counts = coco.encode(np.asfortranarray(mask, np.uint8))["counts"]

        merged = merge_views([view], [detections(view, [0, 0, 1, 1], [1], run_lengths=[counts])], (width, height))

        assert merged.run_lengths == [coco.encode(expected)["counts"]]


WHOLE, LEFT = Crop(0, 0, 200, 100), Crop(0, 0, 100, 100)


@pytest.mark.parametrize(
    ("whole_score", "whole_class", "kept"),
    [(WHOLE_SCORE, 0, [WHOLE_SCORE]), (0.125, 0, [1, 0.125]), (WHOLE_SCORE, 1, [1, WHOLE_SCORE])],
    ids=["its object", "a faint box", "another class"],
)
def test_a_fragment_gives_way_only_to_a_credible_box_of_its_class(whole_score, whole_class, kept):
    found = [
        detections(WHOLE, [80, 20, 180, 80], [whole_score], [whole_class]),
        detections(LEFT, [80, 20, 99, 80], [1]),
    ]

    assert merge_views([WHOLE, LEFT], found, WHOLE.size).scores.tolist() == kept


def test_slanted_neighbours_stay_and_their_doubles_go():
    ship = np.float32([[10, 13], [13, 10], [73, 70], [70, 73]])
    corners = np.stack([ship, ship + np.float32([4, -4])])
    boxes = np.concatenate([corners.min(1), corners.max(1)], axis=1)
    found = [detections(WHOLE, boxes, [0.5, 0.25], corners=corners)]
    found += [detections(LEFT, boxes + 2, [0.75, 0.125], corners=np.roll(corners, 1, axis=1) + 2)]

    assert merge_views([WHOLE, LEFT], found, WHOLE.size).scores.tolist() == [0.75, 0.25]
