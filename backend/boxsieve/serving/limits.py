"""How large one image of a request may be. Each limit is a config parameter: `boxes` is `limit_boxes`."""

from typing import NamedTuple

from boxsieve.serving.model_config import ModelConfig


class PhotoLimits(NamedTuple):
    photo_bytes: int = 64 * 2**20
    photo_pixels: int = 120_000_000

    @classmethod
    def from_config(cls, config: ModelConfig) -> "PhotoLimits":
        return cls(**_read(config, cls._field_defaults))

    def check_bytes(self, tensor: str, count: int) -> None:
        _check(f"{tensor}: the encoded photo has", count, "bytes", "photo_bytes", self.photo_bytes)

    def check_pixels(self, tensor: str, width: int, height: int) -> None:
        """Call this with the sizes in the file's header, before decoding."""
        subject = f"{tensor}: a photo of {width} x {height} has"
        _check(subject, width * height, "pixels", "photo_pixels", self.photo_pixels)


def _read(config: ModelConfig, defaults: dict[str, int]) -> dict[str, int]:
    limits = {name: config.parameter(f"limit_{name}", int, default) for name, default in defaults.items()}
    for name, limit in limits.items():
        if limit <= 0:
            raise ValueError(f"parameter 'limit_{name}': expected a positive integer, got {limit}")
    return limits


def _check(subject: str, count: int, unit: str, name: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{subject} {count:,} {unit}, over this model's limit_{name} of {limit:,}")
