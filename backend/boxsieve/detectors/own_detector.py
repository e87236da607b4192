"""A user's ONNX file as a pipeline: cut at its EfficientNMS node, or finished with NMS if it has none."""

from pathlib import Path

from boxsieve.detectors.configs import Target
from boxsieve.detectors.efficient_nms_cut import cut_pipeline
from boxsieve.detectors.options import Options
from boxsieve.detectors.own_graph import OwnGraph
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.raw_head import FORMS, raw_head_pipeline


def own_pipeline(path: Path, options: Options, target: Target) -> Pipeline:
    own = OwnGraph(path, options, needs_size_range=target == "tensorrt")
    nms_nodes = [node for node in own.graph.node if "NMS" in node.op_type or node.op_type == "NonMaxSuppression"]
    if not nms_nodes:
        return raw_head_pipeline(own)
    if [node.op_type for node in nms_nodes] == ["EfficientNMS_TRT"]:
        return cut_pipeline(own, nms_nodes[0])
    found = ", ".join(node.op_type for node in nms_nodes)
    raise own.error(
        f"it has its own NMS ({found}): export it again without.\nIts outputs:\n{own.declared_outputs()}\n{FORMS}"
    )
