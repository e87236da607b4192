"""RT-DETR as its authors export it: `labels`, `boxes` and `scores` that need no NMS, scaled by `orig_target_sizes`."""

from dataclasses import replace

import numpy as np

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.pipeline import Pipeline, Target
from boxsieve.detectors.sources import layouts
from boxsieve.detectors.sources.head import Outputs
from boxsieve.detectors.sources.onnx_file import OnnxFile, original_name


def recognises(file: OnnxFile) -> bool:
    outputs = {original_name(info.name) for info in file.graph.output}
    is_told_the_size = any(tensor.name == "orig_target_sizes" for tensor in file.further_inputs)
    return is_told_the_size and outputs == {"labels", "boxes", "scores"} and file.options.head is None


def pipeline(file: OnnxFile, target: Target) -> Pipeline:
    nodes, options = NodeList("rt_detr"), file.options
    values = {original_name(info.name): nodes.cast(info.name, np.float32) for info in file.graph.output}
    columns = [nodes.add("Reshape", values[name], nodes.integers([0, 0, -1])) for name in ("boxes", "scores", "labels")]
    rows = nodes.add("Concat", *columns, axis=2)
    no_nms = options.no_nms or (options.iou_threshold is None and not options.agnostic) or None
    as_rows = replace(file.followed_by(nodes), options=replace(options, layout="rows", no_nms=no_nms))
    return layouts.pipeline(Outputs(*as_rows.sampled([rows]), layouts.forms()), target)._replace(clips_boxes=False)
