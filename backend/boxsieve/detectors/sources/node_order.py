"""A graph's nodes in the order of their dependencies, which ONNX Runtime does not ask for and every edit does."""

import heapq
from collections import defaultdict

import onnx

from boxsieve.detectors.graphs import names_read_by, subgraphs


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Converters append their casts at the end. Nodes that are already in order keep it."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    waits_for = [{makers[name] for name in names_read_by(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        for inner in subgraphs(node):
            sort_nodes(inner)
        waits_for[index].discard(index)  # a branch may reuse the name of its node's output
        for maker in waits_for[index]:
            readers[maker].append(index)
    ready, order = [index for index, others in enumerate(waits_for) if not others], []
    while ready:
        order.append(maker := heapq.heappop(ready))
        for index in readers[maker]:
            waits_for[index].remove(maker)
            if not waits_for[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        raise ValueError("its nodes form a cycle")
    if order != sorted(order):
        graph.ClearField("node")
        graph.node.extend(nodes[index] for index in order)
