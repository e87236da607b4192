"""The chunks of a PNG file that Pillow ignores, or reaches only by decoding."""

from collections.abc import Iterator
from typing import IO

from PIL.PngImagePlugin import PngImageFile, PngStream

_SIGNATURE_BYTES, _CHECKSUM_BYTES = 8, 4
_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_DEPTH_IN_HEADER = 8


def read_late_metadata(photo: PngImageFile) -> None:
    """Add to `photo.info` what follows the pixels, where some programs put EXIF."""
    if photo.fp is not None and photo.tile:
        stream = PngStream(photo.fp)
        for kind, length in _chunks(photo.fp):
            if kind in _METADATA:
                stream.call(kind, photo.fp.tell(), length)
        photo.info.update(stream.im_info)


def significant_bits(photo: PngImageFile) -> int | None:
    """What sBIT says of the colours in a file with 16 bits to a sample, if that is from 8 to 15."""
    if photo.fp is None or not photo.tile:  # already decoded
        return None
    for kind, length in _chunks(photo.fp):
        if kind == b"IDAT" or (kind == b"IHDR" and photo.fp.read(length)[_DEPTH_IN_HEADER] != 16):
            break
        if kind == b"sBIT":
            bits = max(photo.fp.read(min(length, 3 if length > 2 else 1)), default=16)  # without alpha's
            return bits if 8 <= bits < 16 else None
    return None


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length, with the file at its data."""
    position = file.seek(_SIGNATURE_BYTES)
    while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
        length = int.from_bytes(head[:4])
        yield head[4:], length
        position = file.seek(position + len(head) + length + _CHECKSUM_BYTES)
