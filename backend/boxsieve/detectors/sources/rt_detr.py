"""RT-DETR, D-FINE, DEIM and their kin as their authors export them: `labels`, `boxes` and `scores` that need no NMS.

They share `orig_target_sizes` and Pillow's filter, and differ in their pixels' values, so the user states those.
"""

from pathlib import Path

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import layouts, nms_cut
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name
from boxsieve.detectors.sources.source import Source

_FAMILY = "the RT-DETR family"
_COLUMNS = ("boxes", "scores", "labels")


def describe(path: Path, model: onnx.ModelProto) -> Source | None:
    is_told_the_size = any(info.name == "orig_target_sizes" for info in model.graph.input)
    return Source().knowing(_FAMILY, filter="pillow") if is_told_the_size else None


def pipeline(file: OnnxFile) -> Pipeline:
    outputs = {original_name(info.name): info.name for info in file.graph.output}
    if outputs.keys() != set(_COLUMNS) or file.source.head or nms_cut.has_nms(file.graph):
        return nms_cut.pipeline_of_any_graph(file)
    nodes = NodeList("rt_detr")
    values = [nodes.cast(outputs[name], np.float32) for name in _COLUMNS]
    table = nodes.add("Concat", *(nodes.add("Reshape", x, nodes.integers([0, 0, -1])) for x in values), axis=2)
    return layouts.finished_rows(file.followed_by(nodes), table, _FAMILY)
