"""RT-DETR, D-FINE, DEIM and their kin as their authors export them: `labels`, `boxes` and `scores` that need no NMS.

They share `orig_target_sizes` and Pillow's filter, and differ in their pixels' values, so the user states those.
"""

from pathlib import Path

import onnx

from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import layouts, nms_cut, rows
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.source import Source

_FAMILY = "the RT-DETR family"


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    is_told_the_size = any(info.name == "orig_target_sizes" for info in model.graph.input)
    return Source().knowing(_FAMILY, filter="pillow") if is_told_the_size else None


def pipeline(file: OnnxFile) -> Pipeline:
    if not rows.has_columns_apart(file) or file.source.head or nms_cut.has_nms(file.graph):
        return nms_cut.pipeline_of_any_graph(file)
    return layouts.finished_rows(file, _FAMILY)._replace(clips_boxes=False)
