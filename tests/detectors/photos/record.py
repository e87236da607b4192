"""Writes the HEIC files beside it. It needs pillow-heif's encoder, which no extra installs: python record.py"""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

FOLDER = Path(__file__).parent
UPRIGHT = Image.open(FOLDER / "coffee.png")


def record(name, mode, samples, orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = pillow_heif.from_bytes(mode, samples.shape[1::-1], samples.tobytes())
    file.save(FOLDER / f"{name}.heic", quality=75, exif=exif.tobytes(), **options)


if __name__ == "__main__":
    sideways = np.asarray(UPRIGHT.transpose(Image.Transpose.ROTATE_90))
    record("turned_grid", "RGB", sideways, 6, tile_size=64)  # as an iPhone stores a portrait
    record("mirrored", "RGB", np.asarray(UPRIGHT)[:, ::-1], 2)
    record("turned_10_bits", "RGB;16", sideways.astype(np.uint16) * 257, 6)
    record("grey_10_bits", "I;16", np.asarray(UPRIGHT.convert("L")).astype(np.uint16) * 257)
