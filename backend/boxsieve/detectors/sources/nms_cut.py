"""A graph with an NMS node, cut into the network, an operator, and whatever follows the node.

The photo model stops at the detections. Where the graph's outputs have fixed sizes, the tensor model goes on to them.
"""

from collections.abc import Callable

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList, Tensor, dependents, subgraphs, trace_back, with_node
from boxsieve.detectors.pipeline import (
    DETECTIONS,
    Claims,
    GraphStep,
    ModelOutput,
    OperatorStep,
    Pipeline,
    detections_of,
    tensors_of,
)
from boxsieve.detectors.sources import layouts
from boxsieve.detectors.sources.network import NETWORK, graph_step, network_of
from boxsieve.detectors.sources.nms_nodes import batched_nms, efficient_nms, onnx_nms
from boxsieve.detectors.sources.nms_nodes.node import FP32, INT32, Replacement, RestoredOutputs, computed_from
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples, original_name
from boxsieve.steps.canvas_config import IMAGES

_NMS = "nms"
_NODES: dict[str, Callable[[OnnxFile, onnx.NodeProto], Replacement]] = {
    "EfficientNMS_TRT": efficient_nms.replacement,
    "NonMaxSuppression": onnx_nms.replacement,
    "TRTBatchedNMS": batched_nms.replacement,
}


def has_nms(graph: onnx.GraphProto) -> bool:
    return bool(_nms_nodes(graph))


def pipeline_of_any_graph(file: OnnxFile) -> Pipeline:
    """One without an NMS node is a head of one of the layouts."""
    return pipeline(file) if has_nms(file.graph) else layouts.pipeline(layouts.outputs_of(file))


def pipeline(file: OnnxFile) -> Pipeline:
    node, *others = _nms_nodes(file.graph)
    if node not in file.graph.node:
        raise file.error(
            f"its NMS ({node.op_type}) lies inside an If or a Loop, where it cannot be cut. If it is one of "
            "torchvision's detectors, export its checkpoint in place of this file:\n"
            "  boxsieve export faster_rcnn --weights FILE.pth --out DIR  # or mask_rcnn, keypoint_rcnn, retinanet\n"
            "Export any other again without its NMS."
        )
    if others or node.op_type not in _NODES:
        raise file.error(
            f"it has its own NMS ({', '.join(each.op_type for each in (node, *others))}), and only one node of "
            f"{', '.join(_NODES)} can be cut: export it again without.\n"
            f"Its outputs:\n{file.declared_outputs()}\n{layouts.forms()}"
        )
    if dependents(file.graph, node.output).isdisjoint(info.name for info in file.graph.output):
        raise file.error(f"it has its own NMS ({node.op_type}), but no output of the graph comes from that node")
    if file.model.producer_name == "tf2onnx" and file.source.box_format is None:  # NMS works either way round
        raise file.error("it comes from TensorFlow, whose boxes often have y first: pass --box-format yxyx or xyxy")
    new = _NODES[node.op_type](file, node)
    found = _cut(new, list(node.output))
    return found._replace(claims=_claims(node, new))


def _claims(node: onnx.NodeProto, new: Replacement) -> Claims:
    """A node can be wrong about what it gets. Its type stands for the layout."""
    parameters, background = new.parameters, new.parameters.get("background_class", -1)
    return Claims(
        node.op_type,
        "logits" if parameters.get("score_activation") else "probabilities",
        "cxcywh" if parameters.get("box_coding") else new.file.source.box_format,
        background if background >= 0 else None,
        raw_scores=None,
        has_own_head=False,
    )


def _nms_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those in branches come first."""
    inner = [each for node in graph.node for branch in subgraphs(node) for each in _nms_nodes(branch)]
    return [*inner, *(node for node in graph.node if "NMS" in node.op_type or node.op_type == "NonMaxSuppression")]


def _cut(new: Replacement, node_outputs: list[str]) -> Pipeline:
    file, after = new.file, dependents(new.file.graph, node_outputs)
    kept_outputs = [info.name for info in file.graph.output] if new.results else []
    late, early = ([name for name in kept_outputs if (name in after) == is_late] for is_late in (True, False))
    carried = _read_after_the_node(file, late, after, node_outputs)
    file, passed_on = _passing_on(file, [*early, *carried])
    network = network_of(file, [*new.inputs, *(tensor.name for tensor in passed_on.values())])
    nms = OperatorStep(_NMS, new.operator, new.parameters, tensors_of(NETWORK, *new.inputs), new.input_dims)
    steps: list[GraphStep | OperatorStep] = [_with_plan_form(network.step, new), nms]

    sources = {name: f"{NETWORK}.{passed_on[name].name}" for name in early}
    if new.results and set(late) <= new.results.unchanged.keys():
        sources |= {name: f"{_NMS}.{new.results.unchanged[name]}" for name in late}
    elif new.results:
        from_network = {name: passed_on[name] for name in carried}
        steps.append(_tail(file, node_outputs, new.results, from_network, late, network.samples))
        sources |= {name: f"outputs.output_{index}" for index, name in enumerate(late)}
    return Pipeline(
        network.canvas,
        steps,
        outputs=detections_of(nms),
        tensor_model_inputs=file.tensor_model_inputs,
        tensor_model_outputs={original_name(name): ModelOutput(sources[name]) for name in kept_outputs}
        or detections_of(nms),
        class_names=file.class_names(new.classes),
        max_batch_size=file.max_batch_size,
        notes=[*network.notes, *new.notes],
        class_count=new.classes,
    )


def _with_plan_form(step: GraphStep, new: Replacement) -> GraphStep:
    if new.plan_node is None:
        return step
    graph = with_node(step.plan_graph or step.graph, new.plan_node)
    return step._replace(plan_graph=graph, plan_notes=[*step.plan_notes, *new.plan_notes])


def _read_after_the_node(file: OnnxFile, outputs: list[str], after: set[str], node_outputs: list[str]) -> list[str]:
    """Return the network's tensors that the rest of the graph reads. Sizes and constants are computed again there."""
    before = computed_from(file.graph, [IMAGES, *(tensor.name for tensor in file.further_inputs)]) - after
    return sorted(trace_back(file.graph, outputs, before | set(node_outputs))[1] & before)


def _passing_on(file: OnnxFile, names: list[str]) -> tuple[OnnxFile, dict[str, Tensor]]:
    """Make these tensors outputs of the network, under names of their own."""
    if not names:
        return file, {}
    (file, samples), nodes, tensors = file.sampled([], shared=names), NodeList("carry"), dict[str, Tensor]()
    for name in dict.fromkeys(names):
        output = nodes.add("Identity", name, output=f"carried_{len(tensors)}")
        tensors[name] = file.batch_first(name, samples[name])._replace(name=output)
    return file.followed_by(nodes), tensors


def _tail(
    file: OnnxFile,
    node_outputs: list[str],
    results: RestoredOutputs,
    carried: dict[str, Tensor],
    outputs: list[str],
    network_samples: list[Samples],
) -> GraphStep:
    """Return what follows the node. Its inputs are the detections and the carried tensors."""
    before, after = NodeList("carried"), NodeList("publish")
    for name, tensor in carried.items():
        before.add("Identity", tensor.name, output=name)
    published = [after.add("Identity", name, output=f"output_{index}") for index, name in enumerate(outputs)]
    remaining, _ = trace_back(file.graph, outputs, {*node_outputs, *carried})
    file = file.with_nodes([*results.nodes.nodes, *before.nodes, *remaining, *after.nodes])

    (_, needed), rows = trace_back(file.graph, published), (results.limit,)
    served = map(Tensor, DETECTIONS, (INT32, FP32, FP32, INT32, INT32), ((1,), (*rows, 4), rows, rows, rows))
    detections = {name: np.zeros((file.sample_batch, *dims), dtype) for name, dtype, dims in served if name in needed}
    carried_inputs = [tensor.name for tensor in carried.values()]
    feeds = [detections | {name: samples[name] for name in carried_inputs} for samples in network_samples]
    runs = [file.run(each, published) for each in feeds]
    for name, new in zip(outputs, published, strict=True):
        file.batch_first(name, runs[0][new])
    sources = tensors_of(_NMS, *detections) | tensors_of(NETWORK, *carried_inputs)
    return graph_step(file, "outputs", sources, feeds, runs)
