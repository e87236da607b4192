"""The fixed-size tensor that a network takes, and how a photo is put on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Resize = Literal["letterbox", "pad", "stretch"]


class Placement(NamedTuple):
    """The part of the canvas that a photo covers."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True)
class Canvas:
    """A tensor value is `(pixel / 255 * pixel_range - mean) / std`, with `mean` and `std` in the tensor's order."""

    height: int
    width: int
    resize: Resize = "letterbox"  # centred; "pad" keeps the photo in the top left corner
    short_edge: int | None = None  # the most that a photo's shorter side is scaled to, however large the canvas
    pad_value: int | None = None  # a pixel value; without one, the tensor is 0 around the photo
    channel_order: Literal["rgb", "bgr"] = "rgb"
    channels_last: bool = False
    pixel_range: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    normalized_boxes: bool = False  # the network's boxes are fractions of the canvas
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1:
            raise ValueError(f"size: expected a positive height and width, got {self.height}x{self.width}")
        if self.short_edge is not None and (self.short_edge < 1 or self.resize == "stretch"):
            raise ValueError(f"short_edge: expected a positive size, and none with stretch, got {self.short_edge}")
        if self.pad_value is not None and not 0 <= self.pad_value <= 255:
            raise ValueError(f"pad_value: expected 0 to 255, got {self.pad_value}")
        if len(self.mean) != 3 or not np.isfinite(self.mean).all():
            raise ValueError(f"mean: expected three finite numbers, got {self.mean}")
        if len(self.std) != 3 or not all(0 < each < np.inf for each in self.std):
            raise ValueError(f"std: expected three positive numbers, got {self.std}")
        if self.dtype == "uint8" and (self.pixel_range, self.mean, self.std) != (255, (0, 0, 0), (1, 1, 1)):
            raise ValueError("a uint8 tensor holds plain pixels: expected a pixel_range of 255, and no mean or std")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, 3) if self.channels_last else (3, self.height, self.width)

    def place(self, width: int, height: int) -> Placement:
        if self.resize == "stretch":
            return Placement(0, 0, self.width, self.height)
        scale = min(self.width / width, self.height / height, (self.short_edge or np.inf) / min(width, height))
        width, height = max(round(width * scale), 1), max(round(height * scale), 1)
        if self.resize == "pad":
            return Placement(0, 0, width, height)
        return Placement((self.width - width) // 2, (self.height - height) // 2, width, height)

    def paint(self, photo: Image.Image, tensor: np.ndarray) -> Placement:
        """Fill `tensor`, of this canvas's shape, from an RGB photo."""
        left, top, width, height = placement = self.place(*photo.size)
        bands = photo.resize((width, height), Image.Resampling.BILINEAR).split()
        planes = np.moveaxis(tensor, 2, 0) if self.channels_last else tensor
        ordered = bands if self.channel_order == "rgb" else bands[::-1]
        for plane, band, values in zip(planes, ordered, self._values_by_pixel, strict=True):
            plane[:] = 0 if self.pad_value is None else values[self.pad_value]
            plane[top : top + height, left : left + width] = values.take(np.asarray(band))
        return placement

    def transform_to_photo(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Return the scale (x, y) and offset (x, y) that take the network's boxes to a photo's pixels."""
        placement = self.place(width, height)
        scale_x, scale_y = width / placement.width, height / placement.height
        unit_x, unit_y = (self.width, self.height) if self.normalized_boxes else (1, 1)
        return scale_x * unit_x, scale_y * unit_y, -placement.left * scale_x, -placement.top * scale_y

    @cached_property
    def _values_by_pixel(self) -> np.ndarray:
        """[3,256]: a look-up is one pass over the photo, where arithmetic is four."""
        pixels = np.arange(256) * self.pixel_range / 255
        return ((pixels - np.array(self.mean)[:, None]) / np.array(self.std)[:, None]).astype(self.dtype)
