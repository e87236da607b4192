"""The layouts of heads without NMS, and the choice between them."""

from dataclasses import replace
from types import ModuleType

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import boxes_scores, rows, yolo, yolox
from boxsieve.detectors.sources.head import HeadLayout, Outputs, head_pipeline
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name

# By their `--layout`. Without that flag, the first that fits and needs none reads the file.
LAYOUTS: dict[str, HeadLayout] = {
    "boxes-scores": boxes_scores.BOXES_SCORES,
    "yolo": yolo.YOLO,
    "yolo-objectness": yolo.YOLO_OBJECTNESS,
    "yolox": yolox.YOLOX,
    "rows": rows.ROWS,
}


def check_name(name: str | None) -> None:
    if name is not None and name not in LAYOUTS:
        raise BoxsieveError(f"--layout: expected one of {', '.join(LAYOUTS)}, got {name!r}")


def outputs_of(file: OnnxFile) -> Outputs:
    if file.source.head is not None:
        file = _own_head().prepare(file)
    elif file.source.layout is not None:
        file = LAYOUTS[file.source.layout].prepare(file)
    file, samples = file.sampled(_used_outputs(file))
    outputs = Outputs(file, samples, forms())
    if any(value.ndim < 2 or len(value) != file.sample_batch for value in samples.values()):
        shapes = ", ".join(str(list(value.shape)) for value in samples.values())
        raise outputs.misfit(f"expected batch-first outputs, but {file.sample_batch} image(s) give {shapes}")
    return outputs


def _own_head() -> ModuleType:
    return import_extra("boxsieve.detectors.sources.own_head", "export")  # only it needs torch


def _used_outputs(file: OnnxFile) -> list[str]:
    names = {original_name(info.name): info.name for info in file.graph.output}
    for name in file.source.use_output or ():
        if name not in names:
            raise file.error(f"--use-output: expected one of {', '.join(map(repr, names))}, got {name!r}")
    return [names[name] for name in file.source.use_output or names]


def pipeline(outputs: Outputs) -> Pipeline:
    if outputs.source.head is not None:
        return _own_head().pipeline(outputs)
    name = outputs.source.layout
    for layout in [LAYOUTS[name]] if name else [each for each in LAYOUTS.values() if not each.needs_flag]:
        if layout.fits(outputs):
            return head_pipeline(outputs.file, layout.read(outputs))
    cause = f"its outputs do not fit {f'--layout {name}' if name else 'any layout'}"
    if len(tables := [repr(original_name(tensor.name)) for tensor in outputs.tables]) > 1:
        cause += f". If {' and '.join(tables)} are several heads, choose one with --use-output"
    raise outputs.misfit(f"{cause}. If they are not decoded yet, write their decoding as --head FILE.py")


def finished_rows(file: OnnxFile, origin: str) -> Pipeline:
    """For a family whose graph gives detections that need no NMS."""
    source = file.source.needing_no_nms(origin).taking(origin, layout="rows")
    return pipeline(outputs_of(replace(file, source=source)))


def forms() -> str:
    return "\n".join(
        [
            "Understood, with N images, B boxes, C classes and E mask or keypoint channels:",
            *(f"  --layout {name:<16} {layout.form}" for name, layout in LAYOUTS.items()),
            "  a graph that ends in an NMS node",
            "Add --no-nms for a head that needs none. For any other head, write its decoding as --head FILE.py.",
        ]
    )
