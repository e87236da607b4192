"""The client's figures in docs/performance.md: tiles beside SAHI, peak memory, and a full queue.

    python scripts/client_report.py tiles|memory|queue yolox_nano.onnx PHOTO_FOLDER

`tiles` needs SAHI, whose own OpenCV is not wanted: pip install --no-deps sahi shapely fire click
"""

import argparse
import contextlib
import logging.handlers
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from boxsieve.bench.mosaic import SCORE, SIDE, make_mosaic
from boxsieve.cli.main import main as boxsieve
from boxsieve.client import Client
from boxsieve.launcher.server import Server

MODEL, OVERLAP, ROUNDS = "yolox", 0.3, 7
QUEUE_SIZE, QUEUED_PHOTOS, IN_FLIGHT = 2, 300, 32
# A process's own peak. Its parent's figure would start at the parent's size.
MEASURED = """import sys
from boxsieve.cli.main import main
assert main(sys.argv[1:]) == 0
print(*(line for line in open("/proc/self/status") if "VmHWM" in line))"""

Found = tuple[np.ndarray, np.ndarray]  # boxes and class ids


@contextlib.contextmanager
def serving(yolox: Path, scratch: Path, queue_size: int | None = None) -> Iterator[Server]:
    repository = scratch / "models"
    with contextlib.redirect_stdout(sys.stderr):
        if boxsieve(["export", str(yolox), "--layout", "yolox", "--name", MODEL, "--fuse", "--out", str(repository)]):
            sys.exit(1)
    if queue_size is not None:
        config = repository / MODEL / "config.pbtxt"
        config.write_text(re.sub(r"max_queue_size: \d+", f"max_queue_size: {queue_size}", config.read_text()))
    with Server([repository], models=[MODEL]) as server:
        yield server


def with_sahi(client: Client, pixels: np.ndarray) -> Callable[[], Found]:
    """SAHI with its default merge, asking the same served model."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction
    from sahi.utils.compatibility import fix_full_shape_list, fix_shift_amount_list

    class Served(DetectionModel):
        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = client.detect(MODEL, image, score_threshold=SCORE)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            (shift,), (shape,) = (
                fix_shift_amount_list(shift_amount_list),
                fix_full_shape_list(full_shape_list) or [None],
            )
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(each.box, each.class_id, each.label, None, each.score, shift, shape)
                    for each in self._original_predictions
                ]
            ]

    model = Served(confidence_threshold=SCORE, device="cpu", load_at_init=False)

    def detect() -> Found:
        found = get_sliced_prediction(pixels, model, SIDE, SIDE, OVERLAP, OVERLAP, verbose=0).object_prediction_list
        return np.array([each.bbox.to_xyxy() for each in found]), np.array([each.category.id for each in found])

    return detect


def tiles(yolox: Path, photos: list[Path], scratch: Path) -> None:
    with serving(yolox, scratch) as server, Client(server.grpc_url) as client:
        mosaic = make_mosaic(client, MODEL, photos)

        def detect(tile: int | None) -> Found:
            found = client.detect(MODEL, mosaic.pixels, score_threshold=SCORE, tile=tile, tile_overlap=OVERLAP)
            return found.boxes, found.class_ids

        contenders = {
            "No tiles": lambda: detect(None),
            "boxsieve": lambda: detect(SIDE),
            "SAHI": with_sahi(client, mosaic.pixels),
        }
        counts = {name: mosaic.times_found(*contender()) for name, contender in contenders.items()}
        seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, contender in contenders.items():
                clock, processor = time.perf_counter(), time.process_time()
                contender()
                seconds[name].append((time.perf_counter() - clock, time.process_time() - processor))
    print(f"| | Found again, of {len(mosaic.boxes)} | Twice | ms | The client's CPU ms |\n|---|---|---|---|---|")
    for name, count in counts.items():
        clock, processor = (1000 * statistics.median(each) for each in zip(*seconds[name], strict=True))
        found = f"{(count > 0).sum()} ({(count > 0).mean():.0%})"
        print(f"| {name} | {found} | {(count > 1).sum()} | {clock:.0f} | {processor:.0f} |")


def memory(yolox: Path, photos: list[Path], scratch: Path) -> None:
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    fifty, hundred, transparent = scratch / "50.jpg", scratch / "100.jpg", scratch / "100.png"
    noisy_photo(photos[0], 8660, 5774).save(fifty, quality=90)
    photo = noisy_photo(photos[0], 12248, 8165)
    photo.save(hundred, quality=90, exif=sideways)
    photo.convert("RGBA").save(transparent, compress_level=0)
    tile = ["--tile", "1280"]
    runs: dict[str, list[Path | str]] = {
        "24 JPEGs of 50 megapixels": [fifty] * 24,
        "Two sideways JPEGs of 100 megapixels, in tiles": [hundred, hundred, *tile],
        "An RGBA PNG of 100 megapixels, in tiles": [transparent, *tile],
    }
    print("| `boxsieve detect` of | Each file, MB | Peak, MB |\n|---|---|---|")
    with serving(yolox, scratch) as server:
        for name, words in runs.items():
            command = [sys.executable, "-c", MEASURED, "detect", *words, "--model", MODEL, "--url", server.grpc_url]
            peak_kib = int(subprocess.check_output(list(map(str, command))).split()[-2])
            print(f"| {name} | {Path(str(words[0])).stat().st_size / 1e6:.0f} | {peak_kib * 1024 / 1e6:.0f} |")


def noisy_photo(path: Path, width: int, height: int) -> Image.Image:
    """Enlarged, with a sensor's noise, without which its file would be far smaller than a camera's."""
    pixels = np.array(Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
    pixels ^= np.random.default_rng(0).integers(0, 16, (height, width, 1), np.uint8)
    return Image.fromarray(pixels)


def queue(yolox: Path, photos: list[Path], scratch: Path) -> None:
    log, retries = logging.getLogger("boxsieve.client"), logging.handlers.BufferingHandler(sys.maxsize)
    log.setLevel(logging.DEBUG)
    log.addHandler(retries)
    many = [photos[index % len(photos)] for index in range(QUEUED_PHOTOS)]
    with serving(yolox, scratch, QUEUE_SIZE) as server, Client(server.grpc_url) as client:
        outcomes = list(client.detect_many(MODEL, many, in_flight=IN_FLIGHT, return_errors=True))
    refused, lost = len(retries.buffer), sum(isinstance(each, Exception) for each in outcomes)
    print(f"{len(many)} photos, {IN_FLIGHT} in flight, a queue of {QUEUE_SIZE}: {refused} refusals, {lost} lost")


def main() -> None:
    parts = {part.__name__: part for part in (tiles, memory, queue)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("yolox", type=Path, help="a trained YOLOX that takes 416 x 416 pixels")
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
    arguments = parser.parse_args()
    if not (photos := sorted(arguments.photos.glob("*.jpg"))):
        parser.error(f"{arguments.photos} holds no .jpg file")
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](arguments.yolox, photos, Path(scratch))


if __name__ == "__main__":
    main()
