"""The TIFF files that Pillow misreads or refuses, through tifffile."""

import logging
import math
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from boxsieve.core.errors import import_extra
from boxsieve.photos.formats.samples import as_picture, top_bits

_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1  # values of PhotometricInterpretation
_MODES = {_WHITE_IS_ZERO: "L", _BLACK_IS_ZERO: "L", 2: "RGB", 5: "CMYK"}
_ALPHA = {1: "a", 2: "A"}  # values of ExtraSamples, and Pillow's letters for premultiplied and plain alpha
_PLANAR, _UNSIGNED = 2, 1
_MAXIMUM_TAGS = (Base.MaxSampleValue, Base.SMaxSampleValue)
# tifffile knows many more, whose decoders take their sizes from the data and not from the header that was checked.
_COMPRESSIONS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD")
_SPARE_PIXELS = 4096 * 4096  # that tiles may have beyond the picture, since they are decoded whole
_MOST_PIECES = 500_000  # 120 million pixels in TIFF's smallest tiles; each costs a call in Python

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or each refusal is also printed


def is_misread(photo: TiffImageFile) -> bool:
    tags = photo.tag_v2
    if photo.mode in ("I", "F"):
        return False
    bits = max(tags.get(Base.BitsPerSample, (1,)))
    planar = tags.get(Base.PlanarConfiguration) == _PLANAR
    inverted = tags.get(Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    if bits == 16:
        return planar or inverted or _stated_bits([tags.get(tag) for tag in _MAXIMUM_TAGS], bits) < bits
    return bits > 8 or (bits == 8 and planar and inverted)


class DeepTiff(ImageFile.ImageFile):
    """A file's first picture, with unsigned samples of 8 to 16 bits. Opening it reads only the header."""

    format = "TIFF"

    def _open(self) -> None:
        self._page = page = import_extra("tifffile", "client").TiffFile(self.fp, offset=0, name="").pages.first
        self._photometric = page.photometric if Base.PhotometricInterpretation in page.tags else _BLACK_IS_ZERO
        _check_layout(page, self._photometric)
        self._mode, self._size = _MODES[self._photometric], (page.imagewidth, page.imagelength)
        if page.samplesperpixel > len(self._mode) and page.extrasamples and self._mode != "CMYK":
            self._mode += _ALPHA.get(page.extrasamples[0], "")
        if (orientation := page.tags.valueof(Base.Orientation)) is not None:
            self.getexif()[Base.Orientation] = orientation

    def load(self) -> Any:
        if self.fp is not None:
            picture = as_picture(self._samples(), self.mode)
            picture = picture.convert(self.mode.upper()) if self.mode.endswith("a") else picture
            self.im, self._mode, self.fp = picture.im, picture.mode, None
        return Image.Image.load(self)

    def _samples(self) -> np.ndarray:
        page = self._page
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if len(page.dataoffsets) < math.prod(page.chunked) or max(ends) > page.parent.filehandle.size:
            raise OSError("the file is truncated")  # tifffile would fill the gap with zeros
        if sum(page.databytecounts) > page.parent.filehandle.size:
            raise OSError("its strips or tiles overlap in the file")  # each would read the same bytes anew
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes,height,width,samples in a plane]
        samples = np.moveaxis(planes, 0, 2).reshape(self.height, self.width, -1)[..., : len(self.mode)]
        bits = _stated_bits([page.tags.valueof(tag) for tag in _MAXIMUM_TAGS], page.bitspersample)
        colours = len(_MODES[self._photometric])
        if samples[..., :colours].max() >> bits:  # the tag is from before an edit
            bits = page.bitspersample
        pixels = top_bits(samples, bits)
        if samples[..., colours:].max(initial=0) >> bits:
            pixels[..., colours:] = top_bits(samples[..., colours:], page.bitspersample)
        if self._photometric == _WHITE_IS_ZERO:
            pixels[..., 0] ^= 255
        return pixels


def _check_layout(page: Any, photometric: int) -> None:
    if page.sampleformat != _UNSIGNED or page.bitspersample not in range(8, 17):
        kind = "unsigned" if page.sampleformat == _UNSIGNED else "signed or floating-point"
        raise ValueError(f"expected unsigned samples of 8 to 16 bits, got {kind} ones of {page.bitspersample}")
    if photometric not in _MODES:
        raise ValueError(f"expected grey, RGB or CMYK, got {getattr(photometric, 'name', photometric)}")
    colours = len(_MODES[photometric])
    if page.samplesperpixel - colours not in (0, 1) or page.imagedepth != 1:
        got = f"{page.samplesperpixel} samples in {page.imagedepth} layers"
        raise ValueError(f"expected one layer of {colours} samples a pixel, or one more for alpha, got {got}")
    if (compression := getattr(page.compression, "name", page.compression)) not in _COMPRESSIONS:
        raise ValueError(f"expected such samples under one of {', '.join(_COMPRESSIONS)}, got {compression}")
    pieces = math.prod(page.chunked) // page.shaped[0]  # in a plane
    tile, picture = page.tiledepth * page.tilewidth * page.tilelength, page.imagewidth * page.imagelength
    if tile > max(picture, _SPARE_PIXELS) or pieces * tile > 4 * picture + _SPARE_PIXELS:
        raise ValueError(f"its tiles of {page.tilewidth} x {page.tilelength} are far larger than the picture")
    if pieces > _MOST_PIECES:
        raise ValueError(f"expected at most {_MOST_PIECES:,} strips or tiles, got {pieces:,}")


def _stated_bits(maxima: list[Any], stored_bits: int) -> int:
    """TIFF defines the maximum as a statistic. So only a value such as 4095, which fills its bits, states a depth."""
    for stated in maxima:
        for bits in range(8, stored_bits):
            if stated is not None and np.all(np.ravel(stated)[:3] == 2**bits - 1):
                return bits
    return stored_bits
