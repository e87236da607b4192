"""TIFF files of more than 8 bits, some of which Pillow alone misreads."""

from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1  # values of PhotometricInterpretation
_PLANAR = 2
_LARGEST_SPARE_TILE = 4096 * 4096  # tiles are decoded whole, however small the picture


class Tiff(TiffImageFile):
    is_negative = False  # the samples are still to be inverted

    def _setup(self) -> None:
        tags = self.tag_v2
        samples, bits = tags.get(Base.SamplesPerPixel, 1), max(tags.get(Base.BitsPerSample, (1,)))
        if samples == 1:
            tags.pop(Base.PlanarConfiguration, None)
        if bits > 8 and tags.get(Base.PhotometricInterpretation, _WHITE_IS_ZERO) == _WHITE_IS_ZERO:
            self.is_negative = Base.PhotometricInterpretation in tags
            tags[Base.PhotometricInterpretation] = _BLACK_IS_ZERO
        try:
            super()._setup()
        except SyntaxError:
            raise ValueError(
                "expected a TIFF in grey, RGB or CMYK with unsigned samples of 8 or 16 bits, "
                f"got another layout, with {samples} of {bits} bits for each pixel"
            ) from None
        tile_width, tile_height = tags.get(Base.TileWidth, 0), tags.get(Base.TileLength, 0)
        if tile_width * tile_height > max(self.width * self.height, _LARGEST_SPARE_TILE):
            raise ValueError(f"its tiles of {tile_width} x {tile_height} are far larger than the picture")
        if bits == 16 and tags.get(Base.PlanarConfiguration) == _PLANAR and not self.use_load_libtiff:
            if self.mode == "CMYK" or tags.get(Base.ExtraSamples) == (1,):
                raise ValueError("expected uncompressed planes of 16 bits to be plain RGB, got CMYK or premultiplied")
            depth = ";16B" if tags.prefix == b"MM" else ";16L"  # Pillow would take each plane for one of 8 bits
            tiles: list[Any] = self.tile
            self.tile = [tile._replace(args=(tile.args[0] + depth, *tile.args[1:])) for tile in tiles]

    def load_prepare(self) -> None:
        if self._im is None:  # or Pillow would apply its own limit on pixels, in place of the caller's
            self.im = Image.core.new(self.mode, self._tile_size)


def stated_bits(photo: TiffImageFile) -> int | None:
    """How many bits of a deep sample are in use, if fewer than 16.

    TIFF defines the maximum as a statistic. So only a value such as 4095, which fills its bits, states a depth.
    """
    stored = max(photo.tag_v2.get(Base.BitsPerSample, (1,)))
    for tag in (Base.MaxSampleValue, Base.SMaxSampleValue):
        for bits in range(8, stored):
            if np.all(np.ravel(photo.tag_v2.get(tag, 0))[:3] == 2**bits - 1):
                return bits
    return stored if 8 < stored < 16 else None
