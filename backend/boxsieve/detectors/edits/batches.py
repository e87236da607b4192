"""Batches as Triton needs them: a batch axis on each tensor, and any size up to the graph's own."""

from collections.abc import Sequence

import onnx

from boxsieve.detectors.graphs import NodeList, Tensor, extract, opset_of, subgraphs, with_nodes, with_prefix

_SLICE_OPSET = 10  # the first whose Slice takes its bounds from tensors


def with_batch_axes(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """Give these tensors a first axis of 1. The graph's own nodes go on reading them without it."""
    result, nodes = with_nodes(model, model.graph.node), NodeList(f"unfold/{names[0]}")
    _mark_as_folded(result.graph, names)
    for name in names:
        shape = nodes.add("Concat", nodes.integers([1]), nodes.add("Shape", f"folded/{name}"), axis=0)
        nodes.add("Reshape", f"folded/{name}", shape, output=name)
    result.graph.node.extend(nodes.nodes)
    return result


def _mark_as_folded(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [f"folded/{name}" if name in names else name for name in side]
        for inner in subgraphs(node):
            _mark_as_folded(inner, names)


def with_smaller_batches(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Given fewer rows, the graph repeats them, and drops the surplus results."""
    if opset_of(model) < _SLICE_OPSET:
        model = onnx.version_converter.convert_version(model, _SLICE_OPSET)
    inputs = [Tensor.declared_by(info) for info in model.graph.input]
    outputs = [Tensor.declared_by(info) for info in model.graph.output]
    full = with_prefix(model, "full/")
    before, after = NodeList("fill"), NodeList("trim")
    count = before.batch_size(inputs[0].name)
    every_row = before.integers(range(batch))
    rows = before.add("Sub", every_row, before.add("Mul", before.add("Div", every_row, count), count))
    for tensor in inputs:
        before.add("Gather", tensor.name, rows, output=f"full/{tensor.name}")
    for tensor in outputs:
        after.add("Slice", f"full/{tensor.name}", after.integers([0]), count, after.integers([0]), output=tensor.name)
    whole = with_nodes(full, [*before.nodes, *full.graph.node, *after.nodes])
    return extract(whole, [each.declaration() for each in inputs], [each.declaration() for each in outputs])
