"""JPEG files that end early. One that lacks only its end marker is whole, and one that lacks pixels is not."""

import io
import re
from collections.abc import Iterator

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from boxsieve.core.errors import import_extra

_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # the markers that a length follows
_HUFFMAN_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA
_FILLER = {"L": 128, "RGB": (128, 128, 128)}  # what libjpeg gives for blocks without data
_MISSING_DATA = re.compile("premature end|instead of RST", re.IGNORECASE)
_READ_BYTES = 1 << 20  # libjpeg takes a slower path near the end of each read
_TRUNCATED = "the file is truncated, and lacks pixels"


class JpegWithoutResolution(JpegImageFile):
    """Pillow gives up on a file whose EXIF resolution has certain wrong types."""

    def _read_dpi_from_exif(self) -> None:
        pass


def load_jpeg(photo: JpegImageFile) -> Image.Image:
    """Pillow ignores libjpeg's warnings, and so would fill a gap before an end marker with grey."""
    file = photo.fp
    if file is None or not photo.tile:  # already decoded
        return photo
    photo.decodermaxblock = _READ_BYTES
    try:
        photo.load()
    except OSError as error:
        if "truncated" not in str(error):
            raise
        file.seek(0)
        return _with_end_marker(file.read(), photo)
    if photo.getpixel((photo.width - 1, photo.height - 1)) == _FILLER.get(photo.mode) and not file.closed:
        file.seek(0)
        if _MISSING_DATA.search(_first_warning(file.read() + _END)):
            raise OSError(_TRUNCATED)
    return photo


def _with_end_marker(encoded: bytes, unfinished: JpegImageFile) -> Image.Image:
    encoded += _END
    if not _has_every_scan(encoded):
        raise OSError(_TRUNCATED)
    if warning := _first_warning(encoded):
        raise OSError(f"the file has no end marker, and may be truncated: {warning}")
    photo = JpegWithoutResolution(io.BytesIO(encoded))
    photo.draft(unfinished.mode, None)
    if photo.size == unfinished.size:
        photo.im = unfinished.im  # so that the pixels are not held twice
    photo.load()
    return photo


def _first_warning(encoded: bytes) -> str:
    try:
        # The smallest picture will do: libjpeg still reads every bit.
        import_extra("simplejpeg", "client").decode_jpeg(encoded, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as warning:
        return str(warning)
    return ""


def _has_every_scan(encoded: bytes) -> bool:
    """libjpeg has no warning for a file that ends between two scans, nor any for arithmetic coding that ends early."""
    wanted: set[tuple[int, int]] = set()  # a component, and one of its 64 coefficients
    finished: set[tuple[int, int]] = set()
    for marker, body in _segments(encoded):
        if marker in _HUFFMAN_FRAMES:
            wanted = {(component, index) for component in body[6::3] for index in range(64)}
        elif marker == _SCAN and len(body) > 3:
            first, last, bit_positions = body[-3:]
            if bit_positions & 15 == 0:  # the scan reaches the lowest bit
                finished |= {(component, index) for component in body[1:-3:2] for index in range(first, last + 1)}
    return bool(wanted) and wanted <= finished


def _segments(encoded: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while marker := _SEGMENT.search(encoded, position):
        position = marker.end() + int.from_bytes(encoded[marker.end() : marker.end() + 2])
        yield marker[1][0], encoded[marker.end() + 2 : position]
