"""A user's ONNX file as a pipeline: cut at its EfficientNMS node, or read as one of the families of heads."""

from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Pipeline, Target
from boxsieve.detectors.sources import boxes_scores, yolo
from boxsieve.detectors.sources.efficient_nms_cut import cut_pipeline
from boxsieve.detectors.sources.head import Family, Outputs, head_pipeline
from boxsieve.detectors.sources.onnx_file import OnnxFile

# By their `--layout`. Without that flag, the first that fits and needs none reads the file.
FAMILIES: dict[str, Family] = {
    "boxes-scores": boxes_scores.BOXES_SCORES,
    "yolo": yolo.YOLO,
    "yolo-objectness": yolo.YOLO_OBJECTNESS,
}


def file_pipeline(path: Path, options: Options, target: Target) -> Pipeline:
    if options.layout is not None and options.layout not in FAMILIES:
        raise BoxsieveError(f"--layout: expected one of {', '.join(FAMILIES)}, got {options.layout!r}")
    file = OnnxFile.load(path, options)
    nms_nodes = [node for node in file.graph.node if "NMS" in node.op_type or node.op_type == "NonMaxSuppression"]
    if not nms_nodes:
        outputs = _outputs(file)
        return head_pipeline(outputs.file, _family(outputs).read(outputs), target)
    if [node.op_type for node in nms_nodes] == ["EfficientNMS_TRT"]:
        return cut_pipeline(file, nms_nodes[0], target)
    found = ", ".join(node.op_type for node in nms_nodes)
    raise file.error(
        f"it has its own NMS ({found}): export it again without.\nIts outputs:\n{file.declared_outputs()}\n{_forms()}"
    )


def _outputs(file: OnnxFile) -> Outputs:
    file, samples = file.sampled([info.name for info in file.graph.output])
    outputs = Outputs(file, samples, _forms())
    if any(value.ndim < 2 or len(value) != file.sample_batch for value in samples.values()):
        shapes = ", ".join(str(list(value.shape)) for value in samples.values())
        raise outputs.misfit(f"expected batch-first outputs, but {file.sample_batch} image(s) give {shapes}")
    if file.metadata.get("end2end") is True:
        raise outputs.misfit("its metadata says that its head needs no NMS: export it with end2end=False")
    if (task := file.metadata.get("task")) in ("obb", "classify"):
        raise outputs.misfit(f"its metadata says that its task is {task!r}, and not to find upright boxes")
    return outputs


def _family(outputs: Outputs) -> Family:
    layout = outputs.options.layout
    for family in [FAMILIES[layout]] if layout else [each for each in FAMILIES.values() if not each.needs_flag]:
        if family.fits(outputs):
            return family
    raise outputs.misfit(f"its outputs do not fit {f'--layout {layout}' if layout else 'any layout'}")


def _forms() -> str:
    return "\n".join(
        [
            "Understood, with N images, B boxes, C classes and E mask or keypoint channels:",
            *(f"  --layout {layout:<16} {family.form}" for layout, family in FAMILIES.items()),
            "  a graph with one EfficientNMS_TRT node",
            "Oriented heads and heads that need no NMS are not supported.",
        ]
    )
