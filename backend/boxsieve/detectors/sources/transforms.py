"""A toolkit's list of transforms as facts. PaddleDetection and MMDeploy have the same few, under other names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Filter, Resize

Transform = Mapping[str, Any]  # its `type`, and its settings
_FLAGS = {"resize": "--resize", "filter": "--filter", "channel_order": "--preprocess", "pixel_range": "--preprocess"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Recipe:
    """Follows the transforms in their order. `facts` are those of a `Source`."""

    def __init__(self, **facts: Any) -> None:
        self.facts: dict[str, Any] = {"pixel_range": 255, **facts}
        self.causes: dict[str, str] = {}  # why a fact cannot be served
        self.transform = ""  # the name of the one at hand
        self._is_normalized = False

    def cannot(self, detail: str, *facts: str) -> None:
        """Without `facts`, nothing is known of what the transform does to the pixels."""
        for name in facts or ("channel_order", "pixel_range", "resize"):
            self.causes.setdefault(name, f"its transform {self.transform}{detail} is not supported")

    def resize(self, how: Resize, size: Sequence[int], filter: Filter | None, filter_name: Any) -> None:
        """To a height and width, or with "pad" within a shorter and a longer edge."""
        if "resize" in self.facts or self._is_normalized or min(size) < 1:
            self.cannot(f" to {list(size)}, at this place", "resize")
        if filter is None:
            self.cannot(f" with the interpolation {filter_name!r}", "filter")
        sizes = {"short_edge": min(size), "long_edge": max(size)} if how == "pad" else {"size": tuple(size)}
        self.facts |= {"resize": how, "filter": filter, **sizes}

    def normalize(self, pixel_range: float, mean: Sequence[float], std: Sequence[float]) -> None:
        if self._is_normalized:
            self.cannot(", a second time,")
        self._is_normalized = True
        self.facts |= {"pixel_range": pixel_range, "mean": tuple(mean), "std": tuple(std)}

    def pad(self, value: Sequence[float], size: Sequence[int] | None = None, stride: int = 1) -> None:
        """At the right and the bottom, to a height and width or to multiples of `stride`."""
        known = self.facts.get("size")
        if known and tuple(size or known) == known and not any(side % stride for side in known):
            return  # the photo fills that size already
        if size is None and stride == 1:
            return
        if known or "stride" in self.facts or "resize" not in self.facts:
            self.cannot(", at this place,", "resize")
        self.facts |= {"size": tuple(size)} if size else {"stride": stride}
        self.fill(value)

    def fill(self, value: Sequence[float]) -> None:
        """What lies around the photo, in the values that the transforms so far have made."""
        mean, std = (np.array(self.facts.get(name, neutral)) for name, neutral in (("mean", 0), ("std", 1)))
        greys = np.unique((np.array(value) * std + mean) * 255 / self.facts["pixel_range"])
        if self._is_normalized and not any(value):
            self.facts["pads_with_zeros"] = True
        elif len(greys) == 1 and greys[0] in range(256):
            self.facts["pad_value"] = int(greys[0])
        else:
            self.cannot(f" with the colour {list(value)}", "resize")


def source_of(
    config: Path,
    recipe: Recipe,
    transforms: Sequence[Transform],
    readers: Mapping[str, Callable[[Recipe, Transform], None]],
) -> Source:
    """`readers` has one for each `type` of transform that is known. Raise `ValueError` for malformed settings."""
    for settings in transforms:
        with expecting("each transform to have a type"):
            recipe.transform = str(settings["type"])
        with expecting(f"{recipe.transform} to have its usual settings"):
            readers.get(recipe.transform, lambda recipe, _: recipe.cannot(""))(recipe, settings)
    facts, causes = recipe.facts, recipe.causes
    if "resize" not in facts:
        causes.setdefault("resize", "it has no transform that resizes a photo")
    if facts.get("resize") == "pad" and "size" not in facts:  # each photo has its own size
        stride = facts.setdefault("stride", 1)
        facts["size"] = (facts["long_edge"] + -facts["long_edge"] % stride,) * 2
    source = Source().knowing(f"its {config.name}", **{name: x for name, x in facts.items() if name not in causes})
    obstacles = {
        name: f"{config}: {cause}. To serve the graph otherwise, choose with {_FLAGS[name]}"
        for name, cause in causes.items()
    }
    return replace(source, obstacles=obstacles)


def fitting(source: Source, config: Path, size: Sequence[int]) -> Source:
    """Return the source for a graph whose input has this height and width. A config may be that of another export."""
    if -1 in size or source.size is None or source.stride is not None or source.size == tuple(size):
        return source
    stated, own = ("x".join(map(str, each)) for each in (source.size, size))
    cause = f"{config} is for an input of {stated}, but the graph's is {own}: remove that file, or give --preprocess"
    return Source(obstacles=dict.fromkeys(("resize", "channel_order", "pixel_range"), cause))


@contextmanager
def expecting(form: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"expected {form}, but {error} is missing") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"expected {form}: {error}") from error


def truth(value: Any) -> bool:
    """YAML's values arrive as text."""
    if str(value).lower() not in _WORDS:
        raise ValueError(f"{value!r} is neither true nor false")
    return _WORDS[str(value).lower()]


def numbers(value: Any, count: int, kind: Callable[[Any], Any] = float) -> tuple[Any, ...]:
    """One number stands for all."""
    values = tuple(map(kind, value if isinstance(value, list) else [value]))
    if len(values) not in (1, count):
        raise ValueError(f"{value!r} is not {count} numbers")
    return (values * count)[:count]
