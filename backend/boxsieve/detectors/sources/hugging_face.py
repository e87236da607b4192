"""Hugging Face's DETR, RT-DETR and YOLOS as ONNX files, with the result of `post_process_object_detection`."""

from dataclasses import replace
from pathlib import Path

import onnx

from boxsieve.core.class_names import names_by_class
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Pipeline, Target
from boxsieve.detectors.sources import layouts
from boxsieve.detectors.sources.hugging_face_configs import (
    CONFIG,
    DETR,
    PROCESSOR,
    Family,
    Processor,
    family_of,
    processor_of,
    read_json,
)
from boxsieve.detectors.sources.onnx_file import Hints, OnnxFile

_OUTPUTS = ("logits", "pred_boxes")
_THRESHOLD = 0.5


def recognises(path: Path, model: onnx.ModelProto, options: Options) -> bool:
    """Whoever describes the head with flags gets what they describe."""
    if options.layout or options.head or options.box_format:
        return False
    has_input = any(info.name == "pixel_values" for info in model.graph.input)
    has_outputs = {info.name for info in model.graph.output}.issuperset(_OUTPUTS)
    return has_outputs and (has_input or "model_type" in read_json(path, CONFIG))


def pipeline(path: Path, model: onnx.ModelProto, options: Options, target: Target) -> Pipeline:
    if any(info.name == "pred_masks" for info in model.graph.output) and not options.use_output:
        raise BoxsieveError(f"{path}: its masks cannot be served: add --use-output logits --use-output pred_boxes")
    family, evidence = family_of(path, model.graph, options)
    as_head = replace(
        options,
        layout="boxes-scores",
        use_output=_OUTPUTS,
        boxes_output="pred_boxes",
        box_format="cxcywh",
        box_units="normalized",
        score_format=family.score_format,
        no_nms=options.no_nms or (options.iou_threshold is None and not options.agnostic) or None,
        score_threshold=_THRESHOLD if options.score_threshold is None else options.score_threshold,
        class_names=None,
        num_classes=None,
    )
    processor = processor_of(path, family, options)
    outputs = layouts.outputs_of(_prepared(path, model, as_head, family, processor))
    logits = outputs.tensors[0]
    if len(logits.dims) != 2:
        raise outputs.misfit("expected its logits to be [N,B,C]")
    queries, columns = logits.dims
    classes = columns - (family.score_format == "softmax")
    as_head = replace(
        as_head,
        background_class=classes if classes < columns else options.background_class,
        max_detections=options.max_detections or queries,
    )
    found = layouts.pipeline(replace(outputs, file=replace(outputs.file, options=as_head)), target)

    notes = [f"By {evidence} it is Hugging Face's {family.name}"]
    if not read_json(path, PROCESSOR):
        notes.append(f"No {PROCESSOR} lies beside it, so the defaults of {family.name}'s image processor apply")
    if processor.keeps_shape and found.canvas.resize != "fit":
        notes.append("The image processor gives each photo its own size. At one size, the detections differ somewhat")
    claims = found.claims if options.score_format else None  # without that flag, the file says what it is
    names = _class_names(path, options, classes)
    return found._replace(class_names=names, notes=[*notes, *found.notes], claims=claims, clips_boxes=False)


def _prepared(path: Path, model: onnx.ModelProto, options: Options, family: Family, processor: Processor) -> OnnxFile:
    """Return the file with its image processor's canvas, as far as the graph's input and the flags allow."""
    short_edge, long_edge = processor.size
    file = OnnxFile.of(path, model, options, Hints((long_edge, long_edge) if processor.keeps_shape else processor.size))
    has_mask = family is DETR and any(tensor.name == "pixel_mask" for tensor in file.further_inputs)
    is_free = file.input_shape[2:] == (-1, -1) and options.size is None
    usual = "stretch" if not processor.keeps_shape else "fit" if is_free else "pad" if has_mask else "stretch"
    channels = file.canvas.channels
    canvas = replace(
        file.canvas,
        resize=options.resize or usual,  # type: ignore[arg-type]
        pad_value=options.pad_value,
        pixel_range=options.pixel_range or processor.pixel_range,
        mean=tuple(options.mean or processor.mean)[:channels],
        std=tuple(options.std or processor.std)[:channels],
        filter=options.filter or "pillow",
        photo_boxes=has_mask,  # DETR's boxes are fractions of what the mask leaves
    )
    if processor.keeps_shape and canvas.resize != "stretch":
        canvas = replace(canvas, short_edge=short_edge, long_edge=long_edge, rounding=family.rounding)
    if canvas.resize == "fit" and ((options.max_batch_size or 1) > 1 or options.size_range):
        raise file.error("each photo has its own size: for --max-batch-size or --size-range, choose one with --size")
    return replace(file, canvas=canvas, fixed_batch=file.fixed_batch or (1 if canvas.resize == "fit" else None))


def _class_names(path: Path, options: Options, classes: int) -> list[str] | None:
    if options.num_classes not in (None, classes):
        raise BoxsieveError(f"{path}: --num-classes is {options.num_classes}, but its logits have {classes} classes")
    if options.class_names is not None:
        return list(names_by_class(options.class_names, classes))
    labels = read_json(path, CONFIG).get("id2label")
    if not isinstance(labels, dict):
        return None
    if labels.keys() != set(map(str, range(classes))):
        raise BoxsieveError(
            f"{path}: its logits have {classes} classes, but the {CONFIG} beside it names {len(labels)}, "
            "so that describes another model"
        )
    return [str(labels[str(index)]) for index in range(classes)]
