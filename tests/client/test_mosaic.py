"""Tiles with a trained detector: what they find again, and the memory that a large photo takes."""

import subprocess
import sys

import pytest
from PIL import ExifTags, Image

from boxsieve.bench.mosaic import SCORE, SIDE, make_mosaic
from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.detectors.repositories import export
from tests.detectors.test_yolox import COCO_SAMPLE, YOLOX, pytestmark  # noqa: F401

PHOTOS = sorted(COCO_SAMPLE.glob("*.jpg"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = export(
        YOLOX, tmp_path_factory.mktemp("mosaic") / "models", "--layout", "yolox", "--name", "yolox", "--fuse"
    )
    with Server([models], models=["yolox"]) as server:
        yield server


def test_tiles_find_a_mosaics_objects_again_and_once(server):
    with Client(server.grpc_url) as client:
        mosaic = make_mosaic(client, "yolox", PHOTOS)
        whole, tiled = (
            client.detect("yolox", mosaic.pixels, score_threshold=SCORE, tile=each) for each in (None, SIDE)
        )

    counts = mosaic.times_found(tiled.boxes, tiled.class_ids)
    assert len(counts) > 25
    assert (mosaic.times_found(whole.boxes, whole.class_ids) > 0).mean() < 0.3
    assert (counts > 0).mean() >= 0.85
    assert (counts > 1).mean() <= 0.1


@pytest.mark.parametrize(("flags", "most_bytes"), [([], 0.2e9), (["--tile", "3000"], 1e9)], ids=["whole", "in tiles"])
def test_a_sideways_photo_of_100_megapixels_takes_little_memory(flags, most_bytes, server, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(PHOTOS[0]).convert("RGB").resize((12_500, 8000), Image.Resampling.NEAREST).save(
        tmp_path / "a.jpg", exif=exif
    )
    program = "import sys; from boxsieve.cli.main import main; main(); print(open('/proc/self/status').read())"
    words = ["detect", tmp_path / "a.jpg", "--model", "yolox", "--url", server.grpc_url, *flags]

    printed = subprocess.check_output([sys.executable, "-c", program, *words], text=True)

    assert "(8000 x 12500)" in printed
    assert int(printed.partition("VmHWM:")[2].split()[0]) * 1024 < most_bytes
