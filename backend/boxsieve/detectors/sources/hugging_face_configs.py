"""Which of Hugging Face's detectors an ONNX file is, and how that detector's image processor prepares photos."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import Options, ScoreFormat
from boxsieve.steps.canvas import Rounding

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_BILINEAR = 2
_DETR_PROCESSOR = {
    "size": {"shortest_edge": 800, "longest_edge": 1333},
    "do_normalize": True,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}


class Family(NamedTuple):
    name: str
    score_format: ScoreFormat  # a softmax has a last column for "no object"
    model_types: tuple[str, ...]
    processor_class: str  # how its name starts
    processor: Mapping[str, Any]  # the defaults
    rounding: Rounding


DETR = Family("DETR", "softmax", ("detr", "table-transformer"), "Detr", _DETR_PROCESSOR, "detr")
YOLOS = Family("YOLOS", "softmax", ("yolos",), "Yolos", _DETR_PROCESSOR, "yolos")
RT_DETR = Family(
    "RT-DETR",
    "logits",
    ("rt_detr",),
    "RTDetr",
    _DETR_PROCESSOR | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "detr",
)
_FAMILIES = (DETR, YOLOS, RT_DETR)


class Processor(NamedTuple):
    size: tuple[int, int]  # the height and width that it stretches to, or its shortest and longest edge
    keeps_shape: bool
    pixel_range: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_json(path: Path, name: str) -> dict[str, Any]:
    """Return the file `name` of the model at `path`, if it is there. On the hub, ONNX files lie in a folder `onnx`."""
    folder = path.absolute().parent
    for file in [folder / name, *([folder.parent / name] if folder.name == "onnx" else [])]:
        if file.is_file():
            try:
                return {**json.loads(file.read_bytes())}
            except (ValueError, TypeError) as error:
                raise BoxsieveError(f"{file} cannot be read as a JSON object: {error}") from error
    return {}


def family_of(path: Path, graph: onnx.GraphProto, options: Options) -> tuple[Family, str]:
    """Return the family and the evidence for it. Logits do not show whether a softmax or a sigmoid reads them."""
    model_type, processor = read_json(path, CONFIG).get("model_type"), read_json(path, PROCESSOR)
    processor_class = str(processor.get("image_processor_type") or processor.get("feature_extractor_type"))
    evidence = {
        f"its {CONFIG}": next((each for each in _FAMILIES if model_type in each.model_types), None),
        "its layers' names": None if model_type else _family_by_names(graph),
        f"its {PROCESSOR}": None
        if model_type
        else next((each for each in _FAMILIES if processor_class.startswith(each.processor_class)), None),
        "--score-format": {"softmax": DETR, "logits": RT_DETR}.get(options.score_format or ""),
    }
    found = {source: family for source, family in evidence.items() if family}
    if not found:
        known = f"its model_type {model_type!r} is not known" if model_type else f"no {CONFIG} lies beside it"
        raise BoxsieveError(
            f"{path}: it has Hugging Face's outputs, but {known}. Say how its logits become scores: "
            "--score-format softmax as in DETR and YOLOS, or --score-format logits for a sigmoid as in RT-DETR"
        )
    (source, family), *others = found.items()
    for other_source, other in others:
        if other.score_format != family.score_format:
            raise BoxsieveError(
                f"{path}: by {source} it is {family.name} and needs --score-format {family.score_format}, "
                f"which contradicts {other_source}"
            )
    if options.score_format == "probabilities":
        raise BoxsieveError(f"{path}: by {source} it is {family.name} and needs --score-format {family.score_format}")
    return family, source


def _family_by_names(graph: onnx.GraphProto) -> Family | None:
    names = " ".join(name for node in graph.node for name in (node.name, *node.input))
    if "enc_score_head" in names:
        return RT_DETR
    if "class_labels_classifier" not in names or "ref_point_head" in names:  # Conditional DETR has a sigmoid
        return None
    return YOLOS if "vit." in names else DETR


def processor_of(path: Path, family: Family, options: Options) -> Processor:
    saved = {key: value for key, value in read_json(path, PROCESSOR).items() if value is not None}
    settings = {**family.processor, **saved}

    def refuse(key: str, flag: str) -> BoxsieveError:
        return BoxsieveError(f"{path}: {key} {settings[key]!r} in its {PROCESSOR} is not supported: choose with {flag}")

    if settings.get("resample", _BILINEAR) != _BILINEAR and options.filter is None:
        raise refuse("resample", "--filter")
    for key, is_unusual in (("do_resize", not settings.get("do_resize", True)), ("pad_size", "pad_size" in settings)):
        if is_unusual and options.resize is None:
            raise refuse(key, "--resize and --size")
    match settings["size"]:
        case {"height": int(first), "width": int(second)}:
            size, keeps_shape = (first, second), False
        case {"shortest_edge": int(first), "longest_edge": int(second)}:
            size, keeps_shape = (first, second), True
        case int(first):
            size, keeps_shape = (first, settings.get("max_size", 1333)), True
        case _ if options.resize and options.size:
            size, keeps_shape = options.size, False
        case _:
            raise refuse("size", "--resize and --size")
    try:
        pixel_range = round(255 * float(settings.get("rescale_factor", 1 / 255)), 6)
        mean, std = (tuple(map(float, settings[key])) for key in ("image_mean", "image_std"))
    except (ValueError, TypeError) as error:
        raise BoxsieveError(f"{path}: its {PROCESSOR} has a value that is no number: {error}") from error
    if not settings["do_normalize"]:
        mean, std = (0.0,) * 3, (1.0,) * 3
    return Processor(size, keeps_shape, pixel_range if settings.get("do_rescale", True) else 255, mean, std)
