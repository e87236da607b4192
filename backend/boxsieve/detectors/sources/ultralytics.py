"""Ultralytics' ONNX files, whose metadata says what they are."""

from typing import Any

import onnx

from boxsieve.detectors.finish import with_keypoints, with_masks
from boxsieve.detectors.pipeline import Pipeline, Target
from boxsieve.detectors.sources import layouts, nms_cut
from boxsieve.detectors.sources.head import Outputs
from boxsieve.detectors.sources.onnx_file import Hints, OnnxFile, metadata_of, original_name
from boxsieve.steps.finish.mask_taps import STRIDE


def hints(model: onnx.ModelProto) -> Hints:
    """Other toolkits write some of the same keys, so these are read from any file."""
    metadata = metadata_of(model)
    keypoint_shape = metadata.get("kpt_shape")
    return Hints(
        size=_size(metadata.get("imgsz")),
        class_names=_class_names(metadata.get("names")),
        keypoint_shape=keypoint_shape if isinstance(keypoint_shape, list) else None,
        has_objectness="stride" in metadata and "task" not in metadata,  # YOLOv5's repository
    )


def recognises(file: OnnxFile) -> bool:
    return "task" in file.metadata or "end2end" in file.metadata


def pipeline(file: OnnxFile, target: Target) -> Pipeline:
    if nms_cut.recognises(file):
        return nms_cut.pipeline(file, target)
    outputs = layouts.outputs_of(file)
    if file.metadata.get("end2end") is True:
        raise outputs.misfit("its metadata says that its head needs no NMS: export it with end2end=False")
    if (task := file.metadata.get("task")) in ("obb", "classify"):
        raise outputs.misfit(f"its metadata says that its task is {task!r}, and not to find upright boxes")
    return _finished(layouts.pipeline(outputs, target), outputs)


def _finished(detector: Pipeline, outputs: Outputs) -> Pipeline:
    """Add what a detection's extra channels stand for."""
    file, extras = outputs.file, detector.outputs.get("detection_extras")
    if extras is None or file.options.extra_channels is not None:
        return detector
    match file.hints.keypoint_shape, [tensor for tensor in outputs.tensors if len(tensor.dims) == 3]:
        case [int(points), 2 | 3 as values], _:
            return with_keypoints(detector, extras.source, points, values, clip=True)
        case None, [prototypes]:
            # Its `predict` drops a detection whose mask is empty. It takes only prototypes of this stride.
            drops = prototypes.dims[1] * STRIDE == file.canvas.height
            source = detector.outputs[original_name(prototypes.name)].source
            return with_masks(detector, extras.source, source, drop_empty=drops)
    return detector


def _size(value: Any) -> tuple[int, int] | None:
    match value:
        case [int(height), int(width)]:
            return height, width
    return None


def _class_names(names: Any) -> list[str] | None:
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    return [str(name) for name in names] if names and isinstance(names, list) else None
