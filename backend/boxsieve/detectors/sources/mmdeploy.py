"""MMDeploy's exports, with the `pipeline.json` that `--dump-info` writes beside them for its SDK."""

from pathlib import Path
from typing import Any

import onnx

from boxsieve.core.text_files import naming, parse_json, read_text
from boxsieve.detectors.sources.image_input import inputs_of
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.transforms import Recipe, Transform, expecting, fitting, numbers, source_of, truth
from boxsieve.steps.canvas import Filter

CONFIG = "pipeline.json"
_FILTERS: dict[str, Filter] = {"bilinear": "opencv", "bicubic": "cubic"}


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    config = path.with_name(CONFIG)
    if not config.is_file():
        return None
    with naming(path):
        inputs = inputs_of(model.graph)
    with naming(config):
        settings = parse_json(read_text(config))
        if not isinstance(settings, dict) or "pipeline" not in settings:
            return None  # other programs use the name too
        with expecting("tasks, one of which has transforms"):
            tasks = settings["pipeline"]["tasks"]
            transforms = [each for task in tasks for each in task.get("transforms", ())]
            fed = [name for task in tasks for name in task.get("input_map", {}).values()]
        if fed and inputs.image.name not in fed:
            return None
        source = source_of(config, Recipe(channel_order="bgr", rounding="half_up"), transforms, _READERS)
    if source.size is not None and len(set(source.size)) > 1:
        # Its releases disagree on whether the width comes first. A fixed input shows it, and else the user does.
        is_transposed = source.size[::-1] == inputs.size
        size = None if -1 in inputs.size else source.size[::-1] if is_transposed else source.size
        source = source.taking(source.origins["size"], size=size)
    return fitting(source, config, inputs.size)


def _load(recipe: Recipe, settings: Transform) -> None:
    if settings.get("color_type", "color") not in ("color", "color_ignore_orientation", "grayscale"):
        recipe.cannot(f" with the color_type {settings['color_type']!r}")
    recipe.facts["channel_order"] = {"bgr": "bgr", "rgb": "rgb"}[settings.get("channel_order", "bgr")]


def _resize(recipe: Recipe, settings: Transform) -> None:
    size, name = numbers(settings["size"], 2, int), settings.get("interpolation", "bilinear")
    recipe.resize("pad" if truth(settings.get("keep_ratio", False)) else "stretch", size, _FILTERS.get(name), name)
    if settings.get("backend", "cv2") != "cv2":
        recipe.cannot(f" with the backend {settings['backend']!r}", "filter")


def _letterbox(recipe: Recipe, settings: Transform) -> None:
    """MMYOLO's."""
    size, name = numbers(settings["scale"], 2, int), settings.get("interpolation", "bilinear")
    recipe.resize(
        "stretch" if truth(settings.get("stretch_only", False)) else "letterbox", size, _FILTERS.get(name), name
    )
    recipe.fill(_colour(settings))
    for key, usual in (("allow_scale_up", True), ("use_mini_pad", False)):
        if truth(settings.get(key, usual)) != usual:
            recipe.cannot(f" with {key} {str(not usual).lower()}", "resize")


def _normalize(recipe: Recipe, settings: Transform) -> None:
    if truth(settings.get("to_rgb", True)):  # before the mean, which is therefore in the tensor's order
        recipe.facts["channel_order"] = "rgb" if recipe.facts["channel_order"] == "bgr" else "bgr"
    recipe.normalize(255, numbers(settings["mean"], 3), numbers(settings["std"], 3))


def _pad(recipe: Recipe, settings: Transform) -> None:
    size = settings.get("size") and numbers(settings["size"], 2, int)
    if truth(settings.get("pad_to_square", False)):
        size = recipe.facts.get("size") or (recipe.facts.get("short_edge"), recipe.facts.get("long_edge"))
        if size[0] is None or size[0] != size[1]:  # the square's side would depend on the photo
            recipe.cannot(" with pad_to_square", "resize")
            return
    for key, usual in (("padding_mode", "constant"), ("logical_or_val", 0), ("orientation_agnostic", False)):
        if settings.get(key, usual) != usual:
            recipe.cannot(f" with the {key} {settings[key]!r}", "resize")
    recipe.pad(_colour(settings), size, int(settings.get("size_divisor") or 1))


def _colour(settings: Transform) -> tuple[Any, ...]:
    value = settings.get("pad_val", 0)
    return numbers(value["img"] if isinstance(value, dict) else value, 3)


_READERS = {
    **dict.fromkeys(("LoadImageFromFile", "LoadImageFromWebcam", "LoadImageFromNDArray"), _load),
    "Resize": _resize,
    "LetterResize": _letterbox,
    "Normalize": _normalize,
    "Pad": _pad,
    **dict.fromkeys(("DefaultFormatBundle", "ImageToTensor", "Collect"), lambda recipe, settings: None),
}
