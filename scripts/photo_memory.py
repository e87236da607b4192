"""What the server's processes add at their peak for photos of 120 megapixels, in MB.

python scripts/photo_memory.py REPOSITORY MODEL
"""

import contextlib
import io
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tritonclient import grpc

from boxsieve.launcher.server import Server

SIZE = 12_000, 10_000


def encoded(mode: str, format: str, size: tuple[int, int] = SIZE) -> bytes:
    file = io.BytesIO()
    Image.new(mode, size, (200, 100, 50, 128)[: len(mode)]).save(file, format, compress_level=1)
    return file.getvalue()


def is_answered(url: str, model: str, photo: bytes) -> bool:
    """The plain client sends a photo as it is, whatever its header says."""
    image = grpc.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[photo]], object))
    with grpc.InferenceServerClient(url) as client, contextlib.suppress(grpc.InferenceServerException):
        client.infer(model, [image])
        return True
    return False


def family_of(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family_of(int(child))


def resident_mb(pids: list[int]) -> float:
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(kilobytes) for text in texts for kilobytes in re.findall(r"VmRSS:\s*(\d+)", text)) * 1024 / 1e6


def main(repository: str, model: str) -> None:
    png, jpeg = encoded("RGBA", "PNG"), encoded("RGB", "JPEG")
    cases = {
        "one RGBA PNG": ([png], 1),
        "eight at once": ([png] * 8, 8),
        "sixteen cut JPEGs, one after another": ([jpeg[: len(jpeg) * 9 // 10]] * 16, 1),
    }
    with Server([repository], models=[model]) as server:

        def send(photos: list[bytes], clients: int, answers: list[bool]) -> None:
            with ThreadPoolExecutor(clients) as pool:
                answers += pool.map(lambda photo: is_answered(server.grpc_url, model, photo), photos)

        send([encoded("RGB", "JPEG", (640, 480))] * 16, 8, [])
        pids = list(family_of(server.pid))
        idle = resident_mb(pids)
        for name, (photos, clients) in cases.items():
            answers: list[bool] = []
            sender, peak = threading.Thread(target=send, args=(photos, clients, answers)), idle
            sender.start()
            while sender.is_alive():
                peak = max(peak, resident_mb(pids))
                sender.join(0.01)
            print(f"{name}: {peak - idle:,.0f} MB, {sum(answers)} of {len(photos)} answered", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
