"""A graph with an NMS node, cut into the network, an operator, and whatever follows the node.

The twin runs all three, so its tensors are the graph's. The photo ensemble stops at the detections.
"""

import numpy as np
import onnx

from boxsieve.detectors.graphs import NodeList, Tensor, dependents, names_read_by, trace_back
from boxsieve.detectors.pipeline import (
    DETECTIONS,
    GraphStep,
    OperatorStep,
    Output,
    Pipeline,
    Target,
    detections_of,
    tensors_of,
)
from boxsieve.detectors.sources import efficient_nms, layouts
from boxsieve.detectors.sources.network import graph_step, network_of
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples, original_name
from boxsieve.steps.canvas_config import IMAGES

_NMS = "nms"
_FP32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_SWAPPED_AXES = (1, 0, 3, 2)
_KEEP_VALUES = frozenset({"Cast", "Concat", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze"})


def recognises(file: OnnxFile) -> bool:
    return bool(_nms_nodes(file))


def pipeline(file: OnnxFile, target: Target) -> Pipeline:
    nodes = _nms_nodes(file)
    if [node.op_type for node in nodes] == [efficient_nms.OP_TYPE]:
        return _cut(file, nodes[0], target)
    raise file.error(
        f"it has its own NMS ({', '.join(node.op_type for node in nodes)}): export it again without.\n"
        f"Its outputs:\n{file.declared_outputs()}\n{layouts.forms()}"
    )


def _nms_nodes(file: OnnxFile) -> list[onnx.NodeProto]:
    return [node for node in file.graph.node if "NMS" in node.op_type or node.op_type == "NonMaxSuppression"]


def _cut(file: OnnxFile, node: onnx.NodeProto, target: Target) -> Pipeline:
    efficient_nms.check(file, node)
    node_inputs, node_outputs = [name for name in node.input if name], list(node.output)
    parameters = efficient_nms.keywords(file, node)
    after = dependents(file.graph, node_outputs)
    late_outputs = [info.name for info in file.graph.output if info.name in after]
    early_outputs = [info.name for info in file.graph.output if info.name not in after]
    if not late_outputs:
        raise file.error("no output of the graph comes from its EfficientNMS_TRT node")
    carried = _read_after_the_node(file, late_outputs, after, node_outputs)
    file, samples = file.sampled([*node_inputs, *early_outputs, *carried])
    doubts = _doubts_about_units(file, node_outputs[1], [samples[name] for name in node_inputs])

    nodes = NodeList("cut")
    nms_inputs = _nms_inputs(file, nodes, node_inputs, samples)
    passed_on: dict[str, Tensor] = {}
    for name in dict.fromkeys([*early_outputs, *carried]):
        output = nodes.add("Identity", name, output=f"carried_{len(passed_on)}")
        passed_on[name] = file.batch_first(name, samples[name])._replace(name=output)
    file = file.followed_by(nodes)
    input_dims = {"boxes": [-1, -1, 4]} if len(nms_inputs[0].dims) == 3 else None
    sources = tensors_of("network", *(tensor.name for tensor in nms_inputs))
    network = network_of(file, [tensor.name for tensor in (*nms_inputs, *passed_on.values())], target)
    nms = OperatorStep(_NMS, "efficient_nms", parameters, sources, input_dims)
    steps: list[GraphStep | OperatorStep] = [network.step, nms]

    results = _node_results(file, node_outputs, parameters["max_output_boxes"], samples[node_inputs[0]].dtype)
    twin_sources = {name: f"network.{passed_on[name].name}" for name in early_outputs}
    unchanged = all(served.dtype == dtype for served, dtype in results.values()) and file.options.box_format != "yxyx"
    if unchanged and set(late_outputs) <= set(node_outputs):
        twin_sources |= {name: f"{_NMS}.{results[name][0].name}" for name in late_outputs}
    else:
        steps.append(_tail(file, results, {name: passed_on[name] for name in carried}, late_outputs, network.samples))
        twin_sources |= {name: f"outputs.output_{index}" for index, name in enumerate(late_outputs)}
    return Pipeline(
        file.canvas,
        steps,
        outputs=detections_of(nms),
        twin_inputs=file.twin_inputs,
        twin_outputs={original_name(info.name): Output(twin_sources[info.name]) for info in file.graph.output},
        class_names=file.class_names(nms_inputs[1].dims[1]),
        max_batch_size=file.max_batch_size,
        notes=network.notes + doubts,
    )


def _read_after_the_node(file: OnnxFile, outputs: list[str], after: set[str], node_outputs: list[str]) -> list[str]:
    """Return the network's tensors that the rest of the graph reads. Sizes and constants are computed again there."""
    from_pixels = {IMAGES}
    for node in file.graph.node:
        if node.op_type not in ("Shape", "Size") and not from_pixels.isdisjoint(names_read_by(node)):
            from_pixels.update(node.output)
    before = from_pixels - after
    return sorted(trace_back(file.graph, outputs, before | set(node_outputs))[1] & before)


def _doubts_about_units(file: OnnxFile, boxes_output: str, inputs: list[np.ndarray]) -> list[str]:
    """These affect only the photo ensemble, so they do not stop the export."""
    if file.options.box_units or file.options.box_format:
        return []
    from_boxes = dependents(file.graph, [boxes_output])
    readers = {node.op_type for node in file.graph.node if not from_boxes.isdisjoint(node.input)}
    if max(np.abs(each).max(initial=0) for each in inputs[::2]) <= 2:
        doubt = "the node's boxes look like fractions of the input"
    elif not readers <= _KEEP_VALUES:
        doubt = "the graph may change the boxes after the node"
    else:
        return []
    return [f"Warning: {doubt}, but photos' boxes assume x, y pixels: check --box-units and --box-format"]


def _nms_inputs(file: OnnxFile, nodes: NodeList, names: list[str], samples: dict[str, np.ndarray]) -> list[Tensor]:
    """Bring the node's inputs to FP32, x before y, and the served shapes."""
    boxes, scores = (file.batch_first(name, samples[name]).dims for name in names[:2])
    rows, classes = scores[0], int(np.prod(scores[1:]))
    anchors_fit = all(samples[name].shape[1:] == (rows, 4) for name in names[2:])
    if len(scores) < 2 or boxes not in ((rows, 4), (rows, 1, 4), (rows, classes, 4)) or not anchors_fit:
        found = ", ".join(str(list(samples[name].shape)) for name in names)
        raise file.error(f"expected NMS of boxes [N,B,4] or [N,B,C,4], scores [N,B,C], anchors [N,B,4], got {found}")
    shapes = {"boxes": (rows, 4) if boxes == (rows, 1, 4) else boxes, "scores": (rows, classes), "anchors": (rows, 4)}

    tensors = []
    for name, (served, dims) in zip(names, shapes.items(), strict=False):
        value = nodes.add("Reshape", nodes.cast(name, _FP32), nodes.integers([0, -1, *dims[1:]]))
        if served != "scores" and file.options.box_format == "yxyx":
            value = nodes.add("Gather", value, nodes.integers(_SWAPPED_AXES), axis=len(dims))
        if served == "anchors":  # usually one set for the whole batch
            shape = nodes.add("Concat", nodes.batch_size(IMAGES), nodes.integers([1, 1]), axis=0)
            value = nodes.add("Expand", value, shape)
        tensors.append(Tensor(nodes.add("Identity", value, output=served), _FP32, dims))
    return tensors


def _node_results(file: OnnxFile, names: list[str], limit: int, floats: np.dtype) -> dict[str, tuple[Tensor, np.dtype]]:
    """Return, for each output of the node, the served tensor that replaces it and the type that the graph expects."""
    declared = [info for info in (*file.graph.value_info, *file.graph.output) if info.type.tensor_type.elem_type]
    types = {info.name: Tensor.declared_by(info).dtype for info in declared if info.name in names}
    served = map(Tensor, DETECTIONS, (_INT32, _FP32, _FP32, _INT32), ((1,), (limit, 4), (limit,), (limit,)))
    return {
        name: (tensor, types.get(name, floats if tensor.dtype == _FP32 else _INT32))
        for name, tensor in zip(names, served, strict=True)
    }


def _tail(
    file: OnnxFile,
    results: dict[str, tuple[Tensor, np.dtype]],
    carried: dict[str, Tensor],
    outputs: list[str],
    network_samples: list[Samples],
) -> GraphStep:
    """Return what follows the node. Its inputs are the detections and the carried tensors."""
    before, after = NodeList("restore"), NodeList("publish")
    for name, (served, dtype) in results.items():
        value = served.name
        if served.name == "detection_boxes" and file.options.box_format == "yxyx":
            value = before.add("Gather", value, before.integers(_SWAPPED_AXES), axis=2)
        before.cast(value, dtype, output=name)
    for name, tensor in carried.items():
        before.add("Identity", tensor.name, output=name)
    published = [after.add("Identity", name, output=f"output_{index}") for index, name in enumerate(outputs)]
    remaining, _ = trace_back(file.graph, outputs, {*results, *carried})
    file = file.with_nodes([*before.nodes, *remaining, *after.nodes])

    _, needed = trace_back(file.graph, published)
    served_inputs = [tensor for tensor, _ in results.values() if tensor.name in needed]
    detections = {tensor.name: np.zeros((file.sample_batch, *tensor.dims), tensor.dtype) for tensor in served_inputs}
    carried_inputs = [tensor.name for tensor in carried.values()]
    feeds = [detections | {name: samples[name] for name in carried_inputs} for samples in network_samples]
    runs = [file.run(each, published) for each in feeds]
    for name, new in zip(outputs, published, strict=True):
        file.batch_first(name, runs[0][new])
    sources = tensors_of(_NMS, *detections) | tensors_of("network", *carried_inputs)
    return graph_step(file, "outputs", sources, feeds, runs)
