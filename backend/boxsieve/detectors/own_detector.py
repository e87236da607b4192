"""A user's ONNX file as a pipeline: cut at its EfficientNMS node, or finished with NMS if it has none."""

from pathlib import Path

from boxsieve.detectors.box_products import without_box_products
from boxsieve.detectors.configs import Target
from boxsieve.detectors.efficient_nms_cut import cut_pipeline
from boxsieve.detectors.options import Options
from boxsieve.detectors.own_graph import OwnGraph
from boxsieve.detectors.pipeline import GraphStep, Pipeline
from boxsieve.detectors.raw_head import FORMS, raw_head_pipeline


def own_pipeline(path: Path, options: Options, target: Target) -> Pipeline:
    pipeline = _with_nms(OwnGraph(path, options, needs_size_range=target == "tensorrt"))
    if target != "tensorrt":
        return pipeline
    steps = [
        step._replace(graph=without_box_products(step.graph)) if isinstance(step, GraphStep) else step
        for step in pipeline.steps
    ]
    return pipeline._replace(steps=steps)


def _with_nms(own: OwnGraph) -> Pipeline:
    nms_nodes = [node for node in own.graph.node if "NMS" in node.op_type or node.op_type == "NonMaxSuppression"]
    if not nms_nodes:
        return raw_head_pipeline(own)
    if [node.op_type for node in nms_nodes] == ["EfficientNMS_TRT"]:
        return cut_pipeline(own, nms_nodes[0])
    found = ", ".join(node.op_type for node in nms_nodes)
    raise own.error(
        f"it has its own NMS ({found}): export it again without.\nIts outputs:\n{own.declared_outputs()}\n{FORMS}"
    )
