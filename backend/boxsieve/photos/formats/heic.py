"""HEIC files, through pi-heif."""

import io
from typing import BinaryIO

from PIL import Image

from boxsieve.core.errors import import_extra

BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_MOST_BOXES = 64  # a photo has about four at the top
_LONG_BOX = 1  # the length that says that one of 64 bits follows


def open_heic(file: BinaryIO) -> Image.Image:
    """Registering the reader would change the user's Pillow, so it is called directly."""
    _check_length(file)
    file.seek(0)
    return import_extra("pi_heif", "client").HeifImageFile(file)


def _check_length(file: BinaryIO) -> None:
    """Phones store a grid of tiles. libheif leaves missing ones blank, and pi-heif cannot ask it to refuse."""
    size, end = file.seek(0, io.SEEK_END), 0
    for _ in range(_MOST_BOXES):
        file.seek(min(end, size))
        head = file.read(16)
        length = int.from_bytes(head[:4])
        end += int.from_bytes(head[8:]) if length == _LONG_BOX else length
        if head[4:8] == b"mdat" and end > size:
            raise OSError(f"the file is truncated: it has {size:,} of its {end:,} bytes")
