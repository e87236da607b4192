"""How late `detect_live`'s answers are when a camera outruns the detector, and what memory it takes.

    python -m scripts.stream_report yolox_nano.onnx [--rate 400] [--seconds 20]

The tests' cameras play a film by the monotonic clock, and each frame shows its number. So an answer's lateness runs
from the moment at which its frame was due, through the camera, the network and the decoder, to the caller.
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from boxsieve.cli.main import main as boxsieve
from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.client import cameras
from tests.detectors.samples import photo

SIZE, FILM_FRAMES = (640, 480), 2000


def arrays(rate: float) -> Iterator[np.ndarray]:
    pixels = np.asarray(photo("astronaut", *SIZE))
    return (cameras.numbered(pixels, number) for number in cameras.on_air(range(FILM_FRAMES), rate))


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def follow(server: str, camera: str | None, rate: float, seconds: float) -> str:
    late, memory = [], []
    with Client(server) as client, contextlib.closing(client.detect_live("yolox", camera or arrays(rate))) as live:
        for frame, found in live:
            late.append((time.monotonic() - cameras.number_of(frame) / rate) % (FILM_FRAMES / rate))
            memory.append(resident_megabytes())
            if 0 not in found.class_ids:  # a person
                raise SystemExit(f"frame {live.number}: the astronaut was not found")
            if live.time > seconds:
                break
    median, p95, most = 1000 * np.percentile(late, [50, 95, 100])
    quarters = ", ".join(f"{max(each):.0f}" for each in np.array_split(memory, 4))
    counts = f"{live.number / live.time:.0f} | {len(late)} | {live.dropped}"
    return f"{counts} | {median:.0f} | {p95:.0f} | {most:.0f} | {quarters}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("yolox", help="a trained YOLOX for COCO")
    parser.add_argument("--rate", type=float, default=400, help="frames a second")
    parser.add_argument("--seconds", type=float, default=20, help="for each source")
    arguments = parser.parse_args()
    rate, spawn = arguments.rate, multiprocessing.get_context("spawn")
    sources = {
        "An iterable of arrays": contextlib.nullcontext(),
        "RTSP, H.264": cameras.RtspCamera(cameras.film("libx264", FILM_FRAMES, SIZE, g="250"), rate),
        "HTTP, Motion JPEG": cameras.HttpCamera(cameras.motion_jpeg(cameras.film("mjpeg", FILM_FRAMES, SIZE)), rate),
    }
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder, "models")
        if boxsieve(["export", arguments.yolox, "--layout", "yolox", "--name", "yolox", "--out", str(models)]):
            raise SystemExit(1)
        print("| Source | Frames a second | Answered | Dropped | Median, ms | 95%, ms | Most, ms | MB, by quarter |")
        with Server([models], models=["yolox"]) as server:
            for name, source in sources.items():
                with source as camera, ProcessPoolExecutor(1, spawn) as process:
                    row = process.submit(follow, server.grpc_url, camera and camera.url, rate, arguments.seconds)
                    print(f"| {name} | {row.result()} |", flush=True)


if __name__ == "__main__":
    main()
