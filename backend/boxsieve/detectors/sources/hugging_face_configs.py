"""Which of Hugging Face's detectors an ONNX file is, and how that detector's image processor prepares photos."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from boxsieve.core.errors import BoxsieveError
from boxsieve.core.text_files import naming, parse_json, read_text
from boxsieve.detectors.options import IMAGENET_MEAN, IMAGENET_STD, ScoreFormat
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Rounding

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_BILINEAR = 2
_DETR_PROCESSOR = {
    "size": {"shortest_edge": 800, "longest_edge": 1333},
    "do_normalize": True,
    "image_mean": IMAGENET_MEAN,
    "image_std": IMAGENET_STD,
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
    ("rt_detr", "rt_detr_v2", "d_fine", "deimv2"),
    "RTDetr",
    _DETR_PROCESSOR | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "detr",
)
_FAMILIES = (DETR, YOLOS, RT_DETR)


def read_json(path: Path, name: str) -> dict[str, Any]:
    """Return the file `name` of the model at `path`, if it is there. On the hub, ONNX files lie in a folder `onnx`."""
    folder = path.absolute().parent
    for file in [folder / name, *([folder.parent / name] if folder.name == "onnx" else [])]:
        if file.is_file():
            with naming(file):
                if not isinstance(content := parse_json(read_text(file)), dict):
                    raise ValueError("expected a JSON object")
            return content
    return {}


def family_of(path: Path, graph: onnx.GraphProto, score_format: str | None) -> tuple[Family, str]:
    """Return the family and the evidence for it. Logits do not show whether a softmax or a sigmoid reads them."""
    model_type = read_json(path, CONFIG).get("model_type")
    evidence = {
        f"its {CONFIG}": _family_by_type(model_type),
        "its layers' names": None if model_type else _family_by_names(graph),
        f"its {PROCESSOR}": None if model_type else _family_by_processor(read_json(path, PROCESSOR)),
        "--score-format": {"softmax": DETR, "logits": RT_DETR}.get(score_format or ""),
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
    if score_format == "probabilities":
        raise BoxsieveError(f"{path}: by {source} it is {family.name} and needs --score-format {family.score_format}")
    return family, source


def _family_by_type(model_type: Any) -> Family | None:
    return next((each for each in _FAMILIES if model_type in each.model_types), None)


def _family_by_processor(settings: Mapping[str, Any]) -> Family | None:
    name = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    return next((each for each in _FAMILIES if name.startswith(each.processor_class)), None)


def _family_by_names(graph: onnx.GraphProto) -> Family | None:
    names = " ".join(name for node in graph.node for name in (node.name, *node.input))
    if "enc_score_head" in names:
        return RT_DETR
    if "class_labels_classifier" not in names or "ref_point_head" in names:  # Conditional DETR has a sigmoid
        return None
    return YOLOS if "vit." in names else DETR


def processor_of(path: Path) -> Source:
    """Return what the image processor's file says. The settings that it leaves out are its class's defaults."""
    saved = {key: value for key, value in read_json(path, PROCESSOR).items() if value is not None}
    source = Source().knowing("Hugging Face's processors", filter="pillow")
    if not saved:
        return source
    family = _family_by_processor(saved) or _family_by_type(read_json(path, CONFIG).get("model_type"))
    settings = {**(family.processor if family else {}), **saved}
    try:
        values = _values(settings)
    except (ValueError, TypeError) as error:
        raise BoxsieveError(f"{path}: its {PROCESSOR} has a value that is no number: {error}") from error
    geometry, obstacles = _geometry(settings, (family or DETR).rounding), {}

    def refusal(key: str, flags: str) -> str:
        return f"{path}: {key} {settings.get(key)!r} in its {PROCESSOR} is not supported: choose with {flags}"

    if settings.get("resample", _BILINEAR) != _BILINEAR:
        source, obstacles["filter"] = Source(), refusal("resample", "--filter")
    unusual = {"size": not geometry, "do_resize": not settings.get("do_resize", True), "pad_size": "pad_size" in saved}
    for key in filter(unusual.get, unusual):
        geometry["resize"], obstacles["resize"] = None, refusal(key, "--resize and --size")
    source = source.knowing(f"its {PROCESSOR}", channel_order="rgb", pads_with_zeros=True, **geometry, **values)
    return replace(source, obstacles=obstacles)


def _geometry(settings: Mapping[str, Any], rounding: Rounding) -> dict[str, Any]:
    match settings.get("size"):
        case {"height": int(height), "width": int(width)}:
            return {"resize": "stretch", "size": (height, width)}
        case {"shortest_edge": int(short), "longest_edge": int(long)}:
            pass
        case int(short):
            long = settings.get("max_size", 1333)
        case _:
            return {}
    return {"resize": "fit", "size": (long, long), "short_edge": short, "long_edge": long, "rounding": rounding}


def _values(settings: Mapping[str, Any]) -> dict[str, Any]:
    factor = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1
    values: dict[str, Any] = {"pixel_range": round(255 * factor, 6)}
    if settings.get("do_normalize") is False:
        return values
    if not {"do_normalize", "image_mean", "image_std"} <= settings.keys():
        return {}
    return values | {name: tuple(map(float, settings[f"image_{name}"])) for name in ("mean", "std")}
