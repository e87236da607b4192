"""The chunks of a PNG file that Pillow ignores, or reaches only by decoding."""

from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngStream

from boxsieve.core.errors import import_extra
from boxsieve.photos.formats.samples import as_picture, top_bits

_SIGNATURE_BYTES, _CHECKSUM_BYTES = 8, 4
_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_DEPTH_IN_HEADER = 8
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_late_metadata(photo: PngImageFile) -> None:
    """Add to `photo.info` what follows the pixels, where some programs put EXIF."""
    if photo.fp is not None and photo.tile:
        stream = PngStream(photo.fp)
        for kind, length in _chunks(photo.fp):
            if kind in _METADATA:
                stream.call(kind, photo.fp.tell(), length)
        photo.info.update(stream.im_info)


def load_png(photo: PngImageFile) -> Image.Image:
    """PNG's rule is that samples fill their 16 bits, whatever sBIT says. Some cameras' programs leave them unscaled."""
    bits = _significant_bits(photo.fp) if photo.fp is not None and photo.tile else 16
    if photo.fp is not None and 8 <= bits < 16:
        photo.fp.seek(0)
        samples = np.atleast_3d(import_extra("imagecodecs", "client").png_decode(photo.fp.read()))
        channels = samples.shape[2]
        colours = samples[..., : channels - 1 + channels % 2]
        if _are_unscaled(colours, bits):
            picture = as_picture(top_bits(colours, bits), _MODES[colours.shape[2]])
            if channels % 2 == 0:
                alpha = samples[..., -1:]
                picture.putalpha(as_picture(top_bits(alpha, 16 if alpha.max() >> bits else bits), "L"))
            return picture
    photo.load()
    return photo


def _are_unscaled(samples: np.ndarray, bits: int) -> bool:
    """Scaled samples can be as low, in a dark picture. Their spare bits then hold no more than scaling puts there."""
    spare = 16 - bits
    if samples.max() >> bits:
        return False
    values = np.unique(samples).astype(np.int64)
    return bool((values > np.ceil((values >> spare) * 65535 / (2**bits - 1))).any())


def _significant_bits(file: IO[bytes]) -> int:
    """Of a file with 16 bits to a sample. Any other gives 16 too."""
    for kind, length in _chunks(file):
        if kind == b"IDAT" or (kind == b"IHDR" and file.read(length)[_DEPTH_IN_HEADER] != 16):
            break
        if kind == b"sBIT":
            return max(file.read(min(length, 3 if length > 2 else 1)), default=16)  # without alpha's
    return 16


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length, with the file at its data."""
    position = file.seek(_SIGNATURE_BYTES)
    while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
        length = int.from_bytes(head[:4])
        yield head[4:], length
        position = file.seek(position + len(head) + length + _CHECKSUM_BYTES)
