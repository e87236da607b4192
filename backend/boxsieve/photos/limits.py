"""How large a photo may be. Each limit is a config parameter: `photo_bytes` is `limit_photo_bytes`."""

from typing import NamedTuple

from boxsieve.core.errors import BadValueError, check_limit

_LONGEST_SIDE = 2**20  # each row and column costs memory of its own, in decoding and in scaling


class PhotoLimits(NamedTuple):
    photo_bytes: int = 64 * 2**20
    photo_pixels: int = 120_000_000

    def check_bytes(self, tensor: str, count: int) -> None:
        check_limit(tensor, "the encoded photo has", count, "bytes", "photo_bytes", self.photo_bytes)

    def check_pixels(self, tensor: str, width: int, height: int) -> None:
        """Call this with the sizes in the file's header, before decoding."""
        subject = f"a photo of {width} x {height} has"
        check_limit(tensor, subject, width * height, "pixels", "photo_pixels", self.photo_pixels)
        if max(width, height) > _LONGEST_SIDE:
            raise BadValueError(tensor, f"expected sides of at most {_LONGEST_SIDE:,} pixels, got {width} x {height}")
