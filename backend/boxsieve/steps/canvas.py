"""The tensor that a network takes, and where a photo lies on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from boxsieve.core.errors import BadValueError, ConfigError

Resize = Literal["letterbox", "pad", "stretch", "fit"]
Filter = Literal["opencv", "pillow", "cubic"]  # OpenCV's bilinear; Pillow's, which averages as it shrinks; OpenCV's
Rounding = Literal["nearest", "half_up", "down", "yolox", "torchvision", "detr", "yolos"]
_PLAIN_ROUNDINGS: dict[Rounding, Callable[[float], int]] = {
    "nearest": round,
    "half_up": lambda side: int(side + 0.5),
    "down": int,
    "yolox": int,
}
_YOLOS_PATCH = 16


class CanvasPlacement(NamedTuple):
    """The part of the canvas that a photo covers."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True)
class Canvas:
    """A tensor value is `(pixel / 255 * pixel_range - mean) / std`, with `mean` and `std` in the tensor's order.

    With one `mean` and `std`, the tensor has one channel: the photo in grey.
    The defaults are those of stored configs, which leave them out.
    """

    height: int
    width: int
    resize: Resize = "letterbox"  # centred; "pad" keeps the photo in the top left corner; "fit" leaves out the rest
    short_edge: int | None = None  # the most that a photo's shorter side is scaled to, however large the canvas
    pad_value: int | None = None  # a pixel value; without one, the tensor is 0 around the photo
    channel_order: Literal["rgb", "bgr"] = "rgb"
    channels_last: bool = False
    pixel_range: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    normalized_boxes: bool = False  # the network's boxes are fractions of the canvas
    dtype: str = "float32"
    filter: Filter = "pillow"
    long_edge: int | None = None  # as `short_edge`, for the longer side
    rounding: Rounding = "nearest"  # of the scaled size; a framework's own rule holds where its size fits
    photo_boxes: bool = False  # the network's boxes are already in the photo's pixels, or fractions of the photo
    # A photo is padded only to multiples of this, and `height` and `width` are the most. That also bounds the shapes.
    stride: int | None = None

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1:
            raise ConfigError(f"size: expected a positive height and width, got {self.height}x{self.width}")
        for name, edge in (("short_edge", self.short_edge), ("long_edge", self.long_edge)):
            if edge is not None and (edge < 1 or self.resize == "stretch"):
                raise ConfigError(f"{name}: expected a positive size, and none with stretch, got {edge}")
        if self.stride is not None:
            if self.stride < 1 or self.height % self.stride or self.width % self.stride:
                raise ConfigError(f"stride: expected a divisor of {self.height} and {self.width}, got {self.stride}")
            if self.resize not in ("letterbox", "pad"):
                raise ConfigError(f"stride: expected it only with letterbox or pad, got {self.resize}")
        if self.rounding not in _PLAIN_ROUNDINGS and None in (self.short_edge, self.long_edge):
            raise ConfigError(f"rounding: expected a short_edge and a long_edge with {self.rounding}")
        if self.pad_value is not None and not 0 <= self.pad_value <= 255:
            raise ConfigError(f"pad_value: expected 0 to 255, got {self.pad_value}")
        if not 0 < self.pixel_range < np.inf:
            raise ConfigError(f"pixel_range: expected a positive number, got {self.pixel_range}")
        if self.channels not in (1, 3) or not np.isfinite(self.mean).all():
            raise ConfigError(f"mean: expected three finite numbers, or one for grey, got {self.mean}")
        if len(self.std) != self.channels or not all(0 < each < np.inf for each in self.std):
            raise ConfigError(f"std: expected three positive numbers, or one for grey as in mean, got {self.std}")
        if self.dtype == "uint8" and (self.pixel_range, {*self.mean}, {*self.std}) != (255, {0}, {1}):
            raise ConfigError("a uint8 tensor holds plain pixels: expected a pixel_range of 255, and no mean or std")

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def follows_photo(self) -> bool:
        """Whether each photo runs at its own size."""
        return self.resize == "fit" or self.stride is not None

    @property
    def shape(self) -> tuple[int, int, int]:
        """With -1 where each photo has its own size."""
        return self.shape_at(-1, -1) if self.follows_photo else self.shape_at(self.width, self.height)

    @property
    def largest_size(self) -> tuple[int, int]:
        """The width and height of the tensor with the most pixels that a photo can need."""
        if self.follows_photo and self.short_edge and self.long_edge:
            return self.size_around([self.place(self.long_edge, self.short_edge)])
        return self.width, self.height

    def shape_at(self, width: int, height: int) -> tuple[int, int, int]:
        return (height, width, self.channels) if self.channels_last else (self.channels, height, width)

    def size_around(self, placements: Sequence[CanvasPlacement]) -> tuple[int, int]:
        """Return the width and height of the tensor that holds a request's photos."""
        sizes = {self._tensor_size(left + width, top + height) for left, top, width, height in placements}
        if len(sizes) > 1:  # padding one to another's size would change its answer
            raise BadValueError(
                None,
                f"these photos run at {' and '.join(f'{x} x {y}' for x, y in sorted(sizes))}, and this model takes "
                "one size in a request: send each in its own, or export with --fuse or --size",
            )
        return sizes.pop()

    def place(self, width: int, height: int) -> CanvasPlacement:
        if self.resize == "stretch":
            return CanvasPlacement(0, 0, self.width, self.height)
        width, height = (max(side, 1) for side in self._scaled_size(width, height))
        if self.resize != "letterbox":
            return CanvasPlacement(0, 0, width, height)
        tensor_width, tensor_height = self._tensor_size(width, height)
        return CanvasPlacement((tensor_width - width) // 2, (tensor_height - height) // 2, width, height)

    def transform_to_photo(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Return the scale (x, y) and offset (x, y) that take the network's boxes to a photo's pixels."""
        placement = self.place(width, height)
        tensor_width, tensor_height = self.size_around([placement])
        if self.resize == "letterbox" and self.stride is not None:
            # Ultralytics fits the photo anew to the tensor that ran. That can differ from `placement` by a pixel.
            placement = replace(self, height=tensor_height, width=tensor_width, stride=None).place(width, height)
        scale_x, scale_y = width / placement.width, height / placement.height
        if self.rounding == "yolox" and self.resize != "stretch":  # one ratio, although the sides were truncated
            scale_x = scale_y = 1 / min(self._edge_scale(width, height), self.width / width, self.height / height)
        offset = -placement.left * scale_x, -placement.top * scale_y
        if self.photo_boxes:
            return (width, height, 0, 0) if self.normalized_boxes else (1, 1, *offset)
        unit_x, unit_y = (tensor_width, tensor_height) if self.normalized_boxes else (1, 1)
        return scale_x * unit_x, scale_y * unit_y, *offset

    def value_table(self) -> np.ndarray:
        """[C,257]: each of the tensor's channels by pixel value, and last its value around the photo."""
        pixels = np.arange(256) * self.pixel_range / 255
        values = (pixels - np.array(self.mean)[:, None]) / np.array(self.std)[:, None]
        padding = np.zeros(self.channels) if self.pad_value is None else values[:, self.pad_value]
        return np.column_stack([values, padding]).astype(self.dtype)

    def value_lines(self) -> np.ndarray:
        """[C,2]: the slope and offset that give each channel of `value_table`, within rounding."""
        std = np.array(self.std, np.float64)
        return np.column_stack([self.pixel_range / 255 / std, 0 - np.array(self.mean) / std])

    def _tensor_size(self, width: int, height: int) -> tuple[int, int]:
        if not self.follows_photo:
            return self.width, self.height
        stride = self.stride or 1
        return width + -width % stride, height + -height % stride

    def _edge_scale(self, width: int, height: int) -> float:
        short_edge, long_edge = self.short_edge or math.inf, self.long_edge or math.inf
        return min(short_edge / min(width, height), long_edge / max(width, height))

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        short_edge, long_edge = self.short_edge or math.inf, self.long_edge or math.inf
        scale = self._edge_scale(width, height)
        if self.rounding not in _PLAIN_ROUNDINGS:
            size = int(width * scale), int(height * scale)
            if self.rounding != "torchvision":
                size = (_detr_size if self.rounding == "detr" else _yolos_size)(width, height, short_edge, long_edge)
            if size[0] <= self.width and size[1] <= self.height:
                return size
        scale = min(scale, self.width / width, self.height / height)
        whole = _PLAIN_ROUNDINGS.get(self.rounding, round)
        return whole(width * scale), whole(height * scale)


def _detr_size(width: int, height: int, short_edge: float, long_edge: float) -> tuple[int, int]:
    """DETR's processor rounds the shorter side and truncates the longer, unless the shorter needs no change."""
    shorter, longer = sorted((width, height))
    exact = long_edge * shorter / longer if longer / shorter * short_edge > long_edge else short_edge
    if round(exact) != shorter:
        shorter, longer = round(exact), int(exact * longer / shorter)
    return (shorter, longer) if width < height else (longer, shorter)


def _yolos_size(width: int, height: int, short_edge: float, long_edge: float) -> tuple[int, int]:
    """As DETR's, with no exception for upright photos, and then cut down to whole patches."""
    size = _detr_size(width, height, short_edge, long_edge)
    if width < height and height / width * short_edge > long_edge:
        size = size[0], int(long_edge * width / height * height / width)
    width, height = (max(side - side % _YOLOS_PATCH, _YOLOS_PATCH) for side in size)
    return width, height
