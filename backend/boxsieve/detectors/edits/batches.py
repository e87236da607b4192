"""Any batch up to its own, for a graph of a fixed batch size."""

import onnx

from boxsieve.detectors.edits.names import with_prefix
from boxsieve.detectors.graphs import NodeList, Tensor, extract, with_nodes


def with_smaller_batches(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Given fewer rows, the graph repeats them, and drops the surplus results."""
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
