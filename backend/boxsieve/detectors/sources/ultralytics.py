"""Ultralytics' ONNX files, whose metadata says what they are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.finish import with_corners, with_keypoints, with_masks
from boxsieve.detectors.options import PRESETS
from boxsieve.detectors.pipeline import ModelOutput, Pipeline
from boxsieve.detectors.sources import layouts, nms_cut, ultralytics_nms, yolo
from boxsieve.detectors.sources.head import Outputs, head_pipeline, with_opset
from boxsieve.detectors.sources.image_input import INPUT_FLAGS
from boxsieve.detectors.sources.model_file import is_from_ultralytics, metadata_of
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name
from boxsieve.detectors.sources.source import METADATA, Source
from boxsieve.detectors.sources.ultralytics_heads import ROW_START, from_rows, has_class_scores
from boxsieve.steps.finish.mask_taps import STRIDE

_PREDICT_IOU = 0.7  # its other defaults are those of `yolo_nms`
_USUAL_STRIDE = 32
_OTHER_TASKS = ("classify", "semantic", "depth")
_ROW_FLAGS = (*INPUT_FLAGS, "num_classes", "classes", "no_nms")
_OPSET = 11  # of the nodes that are added


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    metadata = metadata_of(model)
    if not is_from_ultralytics(metadata):
        return None
    # Where a file takes any size, `predict` pads a photo only to a multiple of the stride.
    stride = metadata.get("stride")
    stride = stride if isinstance(stride, int) and stride > 0 else _USUAL_STRIDE
    source = Source().knowing(METADATA, stride=stride, **PRESETS["yolo"])
    return source.taking(METADATA, resize="stretch") if _is_rt_detr(model) else source


def describe_yolov5(path: Path, model: onnx.ModelProto) -> Source | None:
    """Its repository writes only `stride` and `names`."""
    metadata = metadata_of(model)
    if "stride" not in metadata or "task" in metadata:
        return None
    return Source().knowing(METADATA, has_objectness=True, **PRESETS["yolo"])


def common_facts(model: onnx.ModelProto) -> dict[str, Any]:
    """Other toolkits write some of the same keys, so these are read from any file."""
    metadata = metadata_of(model)
    keypoint_shape = metadata.get("kpt_shape")
    return {
        "size": _size(metadata.get("imgsz")),
        "class_names": _class_names(metadata.get("names")),
        "keypoint_shape": keypoint_shape if isinstance(keypoint_shape, list) else None,
    }


def pipeline(file: OnnxFile) -> Pipeline:
    """Every kind of file is first brought to the plain head, and then read as one."""
    task, settings = file.metadata.get("task"), file.metadata.get("args")
    if task in _OTHER_TASKS:
        raise file.error(f"its metadata says that its task is {task!r}, and not to find objects")
    is_oriented, is_rt_detr = task == "obb", _is_rt_detr(file.model)
    has_nms = isinstance(settings, dict) and settings.get("nms") is True and not is_rt_detr
    if nms_cut.has_nms(file.graph) and not has_nms:
        return nms_cut.pipeline(file)
    if has_nms and file.metadata.get("end2end") is not True:
        file.source.allow_only([*_ROW_FLAGS, "agnostic", "multi_label"], "an Ultralytics export with nms=True")
        outputs = layouts.outputs_of(ultralytics_nms.without_nms(with_opset(file, _OPSET), is_oriented))
    else:
        outputs, has_nms = _plain_outputs(file, is_oriented, is_rt_detr), False
    if not outputs.source.no_nms:
        outputs = replace(outputs, file=outputs.file.knowing(METADATA, iou_threshold=_PREDICT_IOU))
    if is_oriented:
        detector = _oriented(outputs, ultralytics_nms.box_unit(file) if has_nms else 1)
    else:
        detector = _with_extras(layouts.pipeline(outputs), outputs)
    return detector._replace(clips_boxes=not is_rt_detr)


def _is_rt_detr(model: onnx.ModelProto) -> bool:
    """Earlier exporters name no head. Of their detectors, only this one samples its feature maps."""
    metadata = metadata_of(model)
    if "head" in metadata:
        return "RTDETR" in str(metadata["head"])
    is_named = "rtdetr" in str(metadata.get("description")).lower()
    return is_named or any(node.op_type == "GridSample" for node in model.graph.node)


def _plain_outputs(file: OnnxFile, is_oriented: bool, is_rt_detr: bool) -> Outputs:
    outputs, source = layouts.outputs_of(file), file.source
    widths = [table.dims[1] for table in outputs.tables]
    needs_no_nms = file.metadata.get("end2end") is True or is_rt_detr
    # As in `predict`, six columns are rows: earlier exporters wrote no `end2end`.
    if source.layout == "rows" or not (needs_no_nms or (widths == [ROW_START] and source.layout is None)):
        return outputs
    if len(widths) != 1:
        raise outputs.misfit("its head needs no NMS, so expected one output of rows")
    kind = "an Ultralytics head that needs no NMS"
    source.allow_only(_ROW_FLAGS, kind)
    if source.iou_threshold is not None:
        raise BoxsieveError(f"--iou-threshold does not apply to {kind}")
    outputs = replace(outputs, file=with_opset(outputs.file, _OPSET))
    if is_rt_detr:
        outputs = _taking(outputs, box_units="normalized")
        if has_class_scores(outputs):  # as earlier exporters wrote it
            return _taking(outputs, layout="yolo", no_nms=True)
    return layouts.outputs_of(from_rows(outputs, has_corners=not (is_oriented or is_rt_detr)))


def _oriented(outputs: Outputs, box_unit: float) -> Pipeline:
    """The angle is the one extra channel."""
    if (
        not yolo.YOLO.fits(outputs)
        or outputs.source.layout not in (None, "yolo")
        or outputs.source.extra_channels not in (None, 1)
    ):
        raise outputs.misfit("its task is 'obb', so expected one output [N,4+C+1,B] whose last channel is the angle")
    if outputs.file.canvas.resize == "stretch":
        raise BoxsieveError("--resize stretch does not apply to an oriented head, whose rectangles it would skew")
    head = yolo.YOLO.read(_taking(outputs, layout="yolo", extra_channels=1))
    head = head._replace(parameters={**head.parameters, "rotated": True}, has_extras=False)
    return with_corners(head_pipeline(outputs.file, head), box_unit)


def _with_extras(detector: Pipeline, outputs: Outputs) -> Pipeline:
    """Add what a detection's extra channels stand for."""
    file, extras = outputs.file, detector.outputs.get("detection_extras")
    stated = file.source.extra_channels
    match extras, file.source.keypoint_shape, [tensor for tensor in outputs.tensors if len(tensor.dims) == 3]:
        case ModelOutput(channels), [int(points), 2 | 3 as values], _ if stated in (None, points * values):
            return with_keypoints(detector, channels, points, values, clip=True)
        case ModelOutput(channels), None, [prototypes] if stated in (None, prototypes.dims[0]):
            # Its `predict` drops a detection whose mask is empty. All its heads have prototypes of this stride.
            stride = file.canvas.height / prototypes.dims[1]
            maps = detector.outputs[original_name(prototypes.name)].source
            return with_masks(detector, channels, maps, drop_empty=stride == STRIDE, stride=stride)
    return detector


def _taking(outputs: Outputs, **facts: Any) -> Outputs:
    return replace(outputs, file=outputs.file.taking(METADATA, **facts))


def _size(value: Any) -> tuple[int, int] | None:
    match value:
        case [int(height), int(width)]:
            return height, width
    return None


def _class_names(names: Any) -> list[str] | None:
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    return [str(name) for name in names] if names and isinstance(names, list) else None
