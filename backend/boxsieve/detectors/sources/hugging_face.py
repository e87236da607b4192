"""Hugging Face's DETR, RT-DETR, YOLOS and their kin, with the result of `post_process_object_detection`."""

from dataclasses import replace
from pathlib import Path

import onnx

from boxsieve.core.class_names import names_by_class
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import layouts, nms_cut
from boxsieve.detectors.sources.hugging_face_configs import CONFIG, DETR, family_of, processor_of, read_json
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name
from boxsieve.detectors.sources.source import Source

_OUTPUTS = ("logits", "pred_boxes")
_THRESHOLD = 0.5


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    has_input = any(info.name == "pixel_values" for info in model.graph.input)
    has_outputs = {info.name for info in model.graph.output}.issuperset(_OUTPUTS)
    return processor_of(path) if has_outputs and (has_input or "model_type" in read_json(path, CONFIG)) else None


def pipeline(file: OnnxFile) -> Pipeline:
    told, has_mask = file.source, any(tensor.name == "pixel_mask" for tensor in file.further_inputs)
    if told.layout or told.head or told.box_format:  # whoever describes the head gets what they describe
        return nms_cut.pipeline_of_any_graph(_with_geometry(file, has_mask))
    if any(original_name(info.name) == "pred_masks" for info in file.graph.output) and not told.use_output:
        raise file.error("its masks cannot be served: add --use-output logits --use-output pred_boxes")
    family, evidence = family_of(file.path, file.graph, told.score_format)
    reads_mask = has_mask and family is DETR  # its boxes are then fractions of what the mask leaves
    head = told.needing_no_nms(evidence).knowing(evidence, score_threshold=_THRESHOLD)
    head = head.taking(evidence, layout="boxes-scores", use_output=_OUTPUTS, boxes_output="pred_boxes")
    head = head.taking(evidence, box_format="cxcywh", box_units="normalized", score_format=family.score_format)
    head = head.taking(evidence, class_names=None, num_classes=None)  # they do not count "no object"
    outputs = layouts.outputs_of(_with_geometry(replace(file, source=head, photo_boxes=reads_mask), reads_mask))

    logits = outputs.tensors[0]
    if len(logits.dims) != 2:
        raise outputs.misfit("expected its logits to be [N,B,C]")
    queries, columns = logits.dims
    classes = columns - (family.score_format == "softmax")
    whole = outputs.file.knowing(evidence, max_detections=queries)
    whole = whole.taking(evidence, background_class=classes) if classes < columns else whole
    names = _class_names(file, classes)
    found = layouts.pipeline(replace(outputs, file=whole))

    notes = [f"By {evidence} it is Hugging Face's {family.name}"]
    if told.short_edge is not None and found.canvas.resize != "fit":
        notes.append("The image processor gives each photo its own size. At one size, the detections differ somewhat")
    claims = found.claims if told.score_format else None  # without that flag, the file says what it is
    return found._replace(class_names=names, notes=[*notes, *found.notes], claims=claims, clips_boxes=False)


def _with_geometry(file: OnnxFile, reads_mask: bool) -> OnnxFile:
    """A processor that gives each photo its own size can do so only where the graph and the flags leave that free."""
    source = file.source
    if source.resize != "fit":
        return file
    if file.inputs.size != (-1, -1) or source.is_told("size"):
        return file.taking("its fixed size", resize="pad" if reads_mask else "stretch")
    if (source.max_batch_size or 1) > 1 or source.size_range:
        raise file.error("each photo has its own size: for --max-batch-size or --size-range, choose one with --size")
    return replace(file, fixed_batch=file.fixed_batch or 1)


def _class_names(file: OnnxFile, classes: int) -> list[str] | None:
    source = file.source
    if source.num_classes not in (None, classes):
        raise file.error(f"--num-classes is {source.num_classes}, but its logits have {classes} classes")
    if source.class_names and source.is_told("class_names"):
        return list(names_by_class(source.class_names, classes))
    labels = read_json(file.path, CONFIG).get("id2label")
    if not isinstance(labels, dict):
        return None
    if labels.keys() == set(map(str, range(classes))):
        return [str(labels[str(index)]) for index in range(classes)]
    if source.num_classes:
        return None
    raise file.error(
        f"its logits have {classes} classes, but the {CONFIG} beside it names {len(labels)}, "
        "so that describes another model"
    )
