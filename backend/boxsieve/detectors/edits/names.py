"""A prefix for a graph's names."""

import onnx

from boxsieve.detectors.graphs import subgraphs, with_nodes


def with_prefix(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    """Rename every tensor, so that none can collide with a name that is added later."""
    result = with_nodes(model, model.graph.node)
    _rename(result.graph, prefix)
    return result


def _rename(graph: onnx.GraphProto, prefix: str) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = prefix + info.name
    for weights in graph.initializer:
        weights.name = prefix + weights.name
    for node in graph.node:
        node.input[:] = [name and prefix + name for name in node.input]
        node.output[:] = [name and prefix + name for name in node.output]
        for inner in subgraphs(node):
            _rename(inner, prefix)
