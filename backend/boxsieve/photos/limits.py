"""How large a photo may be. Each limit is a config parameter: `photo_bytes` is `limit_photo_bytes`."""

from typing import NamedTuple

from boxsieve.core.errors import check_limit


class PhotoLimits(NamedTuple):
    photo_bytes: int = 64 * 2**20
    photo_pixels: int = 120_000_000

    def check_bytes(self, tensor: str, count: int) -> None:
        check_limit(tensor, "the encoded photo has", count, "bytes", "photo_bytes", self.photo_bytes)

    def check_pixels(self, tensor: str, width: int, height: int) -> None:
        """Call this with the sizes in the file's header, before decoding."""
        subject = f"a photo of {width} x {height} has"
        check_limit(tensor, subject, width * height, "pixels", "photo_pixels", self.photo_pixels)
