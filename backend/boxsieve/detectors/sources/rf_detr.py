"""Roboflow's RF-DETR, whose metadata says everything: a sigmoid, the best over all classes, and no NMS."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxsieve.core.class_names import names_by_class
from boxsieve.core.text_files import naming, parse_json
from boxsieve.detectors.finish import with_masks
from boxsieve.detectors.graphs import NodeList, Tensor
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import layouts, nms_cut, yolo
from boxsieve.detectors.sources.head import Head, Outputs, head_pipeline
from boxsieve.detectors.sources.image_input import INPUT_FLAGS
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.source import METADATA, Source
from boxsieve.detectors.sources.transforms import expecting
from boxsieve.steps.finish.base import BOXES

_KEY = "rfdetr_inference"
_PREDICT_THRESHOLD = 0.5
_SUPPORTED = {
    "schema_version": (1,),
    "task": ("detect", "segment"),  # keypoints change the scores by their uncertainty
    "channel_order": ("RGB",),
    "resize_interpolation": ("bilinear",),
    "box_format": ("cxcywh_normalized",),
    "selection_policy": ("all_logits",),
}
_EVERYWHERE = (0, 0, 2**20, 2**20)  # as a box, it holds any photo


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    with naming(path):
        if (stated := _stated(model)) is None:
            return None
        for key, values in _SUPPORTED.items():
            if stated.get(key, values[0]) not in values:
                raise ValueError(f"its {_KEY} has the {key} {stated[key]!r}: expected {' or '.join(map(repr, values))}")
        with expecting(f"its {_KEY} as rfdetr writes it"):
            roles = ("pred_boxes", "pred_logits", "pred_masks")[: 3 if stated["task"] == "segment" else 2]
            pixels = {
                "pixel_range": round(255 * stated.get("pixel_scale", 1 / 255), 6),
                "mean": tuple(map(float, stated["means"])),
                "std": tuple(map(float, stated["stds"])),
                "filter": "pillow" if stated.get("resize_antialias") else "opencv",
            }
            head = {
                "use_output": [stated["outputs"][role] for role in roles],
                "max_detections": int(stated["num_select"]),
                "score_threshold": _PREDICT_THRESHOLD,
            }
    return Source().knowing(METADATA, resize="stretch", channel_order="rgb", **pixels, **head)


def _stated(model: onnx.ModelProto) -> dict[str, Any] | None:
    with expecting(f"its {_KEY} to be a JSON object"):
        return next(({**parse_json(entry.value)} for entry in model.metadata_props if entry.key == _KEY), None)


def pipeline(file: OnnxFile) -> Pipeline:
    if file.source.is_told("layout", "head", "box_format"):  # whoever describes the head gets what they describe
        return nms_cut.pipeline_of_any_graph(file)
    file.source.allow_only([*INPUT_FLAGS, "num_classes", "classes", "agnostic", "no_nms"], "RF-DETR")
    source = file.source.needing_no_nms(METADATA).knowing(METADATA, box_units="normalized", multi_label=True)
    outputs = layouts.outputs_of(replace(file, source=source))
    boxes, logits, *masks = outputs.tensors
    queries, columns = logits.dims[0], logits.dims[-1]
    if boxes.dims != (queries, 4) or len(logits.dims) != 2 or any(x.dims[:-2] != (queries,) for x in masks):
        raise outputs.misfit("expected RF-DETR's boxes [N,Q,4], logits [N,Q,C] and any masks [N,Q,H,W]")

    nodes = NodeList("head")
    parts = [nodes.cast(boxes.name, np.float32), nodes.add("Sigmoid", nodes.cast(logits.name, np.float32))]
    if masks:  # the queries' masks serve as prototypes, of which a detection's coefficients pick its own
        parts.append(_for_each_image(nodes, np.eye(queries), boxes))
        bounds = _for_each_image(nodes, np.tile(_EVERYWHERE, (source.max_detections or 1, 1)), boxes)
        masks.append(Tensor(bounds, np.dtype(np.float32), ()))
    nodes.add("Transpose", nodes.add("Concat", *parts, axis=2), perm=[0, 2, 1], output="prediction")
    parameters = yolo.parameters(outputs, columns, objectness=False)
    head = Head(nodes, "yolo_nms", ["prediction"], parameters, None, has_extras=bool(masks), others=masks)
    found = head_pipeline(outputs.file, head)._replace(class_names=_class_names(outputs, columns), claims=None)
    return _with_masks(found) if masks else found


def _for_each_image(nodes: NodeList, table: np.ndarray, like: Tensor) -> str:
    shape = nodes.add("Concat", nodes.batch_size(like.name), nodes.integers([1, 1]), axis=0)
    return nodes.add("Expand", nodes.floats(table[None]), shape)


def _with_masks(found: Pipeline) -> Pipeline:
    """A mask may reach beyond its box. The tensor model has each query's logits, which `detection_indices` pick."""
    (name, logits), (_, bounds), *detections, (_, coefficients) = found.outputs.items()
    found = found._replace(outputs=dict(detections), tensor_model_outputs={**dict(detections), name: logits})
    found = with_masks(found, coefficients.source, logits.source)
    *earlier, tracing = found.steps
    return found._replace(steps=[*earlier, tracing._replace(sources={**tracing.sources, BOXES: bounds.source})])


def _class_names(outputs: Outputs, columns: int) -> Sequence[str] | None:
    """It has a column more than it counts classes, and COCO's ids leave gaps."""
    source, stated = outputs.source, _stated(outputs.file.model) or {}
    with naming(outputs.file.path), expecting(f"its {_KEY} to name the classes"):
        named = stated.get("class_id_to_name") or dict(enumerate(stated["class_names"]))
        by_id = {int(number): str(name) for number, name in named.items()}
    if source.num_classes not in (None, columns - 1, columns):
        raise outputs.misfit(f"--num-classes is {source.num_classes}, but its logits have {columns} columns")
    if source.class_names and source.is_told("class_names"):
        if len(source.class_names) != len(by_id):
            return names_by_class(source.class_names, columns)
        by_id = dict(zip(sorted(by_id), source.class_names, strict=True))
    return [by_id.get(number, str(number)) for number in range(columns)]
