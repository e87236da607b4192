"""Write photos as perf_analyzer's `--input-data` for a photo ensemble, which refuses random bytes."""

import argparse
import base64
import io
import json
from pathlib import Path

import skimage.data
from PIL import Image


def sample_photos() -> list[bytes]:
    """Return scikit-image's free photos as JPEG, which is what cameras send."""
    photos = []
    for pixels in (skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        photos.append(file.getvalue())
    return photos


def request(photo: bytes) -> dict[str, object]:
    serialised = len(photo).to_bytes(4, "little") + photo  # perf_analyzer sends base64 data as it is
    return {"image": {"b64": base64.b64encode(serialised).decode()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("photos", nargs="*", type=Path, help="default: three samples")
    arguments = parser.parse_args()
    photos = [path.read_bytes() for path in arguments.photos] or sample_photos()
    arguments.out.write_text(json.dumps({"data": [request(photo) for photo in photos]}))


if __name__ == "__main__":
    main()
