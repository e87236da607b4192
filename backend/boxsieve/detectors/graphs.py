"""Reading and editing ONNX graphs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

BATCH_AXIS = "batch"
MOVE_VALUES = frozenset(
    {
        *("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Flatten"),
        *("DepthToSpace", "Expand", "GatherElements", "GatherND", "SpaceToDepth", "Tile"),
    }
)
_BYTE_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Resize", "Sub"})
_BYTES_TO_OTHER_TYPES = frozenset(
    {"ArgMax", "ArgMin", "Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
)
# Which of an operator's inputs are uint8 together.
_BYTE_OPERANDS = {
    **dict.fromkeys((*_BYTE_ARITHMETIC, *_BYTES_TO_OTHER_TYPES, "Clip", "Concat", "Max", "Min"), slice(None)),
    **dict.fromkeys((*MOVE_VALUES, "MaxPool", "ReduceMax", "ReduceMin", "Resize"), slice(1)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Where": slice(1, 3),
}


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype
    dims: tuple[int, ...]  # without the batch axis; -1 where the size is free

    @classmethod
    def declared_by(cls, info: onnx.ValueInfoProto) -> "Tensor":
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        return cls(info.name, dtype, declared_shape(info)[1:])

    def declaration(self, batch: int | None = None) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        dims = [None if size == -1 else size for size in self.dims]  # TensorRT takes sizes of one name as equal
        return helper.make_tensor_value_info(self.name, element_type, [batch or BATCH_AXIS, *dims])

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype} [{','.join(map(str, ('N', *self.dims)))}]"


def declared_shape(info: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in info.type.tensor_type.shape.dim)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def constants_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:  # how torch shares equal weights
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read_by(node: onnx.NodeProto) -> list[str]:
    """The branches of an `If` or a `Loop` read the outer graph's tensors without listing them as inputs."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in names_read_by(inner)]
    return names


def dependents(graph: onnx.GraphProto, sources: Iterable[str]) -> set[str]:
    """Return `sources` and every tensor that is computed from them."""
    reached = set(sources)
    for node in graph.node:
        if not reached.isdisjoint(names_read_by(node)):
            reached.update(node.output)
    return reached - {""}


def trace_back(
    graph: onnx.GraphProto, outputs: Iterable[str], given: Collection[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes that compute `outputs` from `given`, in order, and every tensor that is involved."""
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(names_read_by(node))
    return nodes[::-1], needed


def extract(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Return the part of a model between `inputs` and `outputs`, as a model of its own."""
    nodes, needed = trace_back(model.graph, [info.name for info in outputs], {info.name for info in inputs})
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    domains = {"", "ai.onnx", *(node.domain for node in nodes)}
    return helper.make_model(
        helper.make_graph(nodes, model.graph.name or "graph", inputs, outputs, weights),
        ir_version=max(model.ir_version, 4),  # from 4 on, weights need not be listed as inputs
        opset_imports=[opset for opset in model.opset_import if opset.domain in domains or model.functions],
        functions=model.functions,
        producer_name="boxsieve",
    )


def prefix_names(graph: onnx.GraphProto, prefix: str) -> None:
    """Rename every tensor, so that none can collide with a name that is added later."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = prefix + info.name
    for weights in graph.initializer:
        weights.name = prefix + weights.name
    for node in graph.node:
        node.input[:] = [name and prefix + name for name in node.input]
        node.output[:] = [name and prefix + name for name in node.output]
        for inner in subgraphs(node):
            prefix_names(inner, prefix)


class NodeList:
    """Collects new nodes. Each method returns the name of the tensor that it makes."""

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{self.scope}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, values: np.ndarray | np.generic) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values)))

    def integers(self, values: int | Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def cast(self, name: str, dtype: np.dtype | type, output: str | None = None) -> str:
        return self.add("Cast", name, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def batch_size(self, name: str) -> str:
        """As a tensor of shape [1]."""
        return self.add("Gather", self.add("Shape", name), self.integers([0]))

    def surround(self, graph: onnx.GraphProto, after: "NodeList") -> None:
        """Put these nodes before a graph's own, and `after`'s behind them."""
        for index, node in enumerate(self.nodes):
            graph.node.insert(index, node)
        graph.node.extend(after.nodes)


def cast_bytes_first(model: onnx.ModelProto) -> None:
    """Hold uint8 values as floats, and compute as uint8 does. TensorRT has uint8 only as an input or output."""
    graph, rewritten = model.graph, NodeList("bytes")
    constants = constants_of(graph)
    byte_inputs = [info.name for info in graph.input if info.type.tensor_type.elem_type == onnx.TensorProto.UINT8]
    floats = {name: rewritten.cast(name, np.float32) for name in byte_inputs}  # uint8 tensor -> its float twin

    def float_of(name: str) -> str:
        if name in constants:
            return rewritten.constant(numpy_helper.to_array(constants[name]).astype(np.float32))
        return name and (floats.get(name) or rewritten.cast(name, np.float32))

    for node in graph.node:
        values = _BYTE_OPERANDS.get(node.op_type, slice(0))
        reads_bytes = not floats.keys().isdisjoint(node.input[values])
        casts_to_bytes = node.op_type == "Cast" and attributes_of(node)["to"] == onnx.TensorProto.UINT8
        twin = onnx.NodeProto()
        twin.CopyFrom(node)
        if reads_bytes:
            twin.input[values] = [float_of(name) for name in node.input[values]]
        if casts_to_bytes:
            results = {node.output[0]: twin.input[0] if reads_bytes else _as_byte(rewritten, node.input[0])}
        elif reads_bytes and node.op_type not in _BYTES_TO_OTHER_TYPES:
            names = node.output if node.op_type == "Split" else node.output[:1]
            results = {name: f"bytes/of/{name}" for name in names}
            twin.output[: len(names)] = list(results.values())
            rewritten.nodes.append(twin)
            if node.op_type in _BYTE_ARITHMETIC:
                results = {names[0]: _as_byte(rewritten, twin.output[0], saturate=node.op_type == "Resize")}
        else:
            rewritten.nodes.append(twin)
            continue
        floats |= results
        for name, result in results.items():  # for the outputs, and operators that are not known here
            rewritten.cast(result, np.uint8, output=name)

    if floats:
        graph.ClearField("node")
        graph.node.extend(rewritten.nodes)
        model.CopyFrom(extract(model, list(graph.input), list(graph.output)))  # drops the casts that nothing reads


def _as_byte(nodes: NodeList, name: str, saturate: bool = False) -> str:
    """Return, as a float, what a uint8 would keep of a value."""
    whole = nodes.cast(nodes.cast(name, np.int32), np.float32)
    if saturate:
        return nodes.add("Min", nodes.add("Relu", whole), nodes.constant(np.float32(255)))
    span = nodes.constant(np.float32(256))
    return nodes.add("Sub", whole, nodes.add("Mul", nodes.add("Floor", nodes.add("Div", whole, span)), span))


def accept_smaller_batches(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Let a graph of a fixed batch size take fewer rows too: it repeats them, and drops the surplus results."""
    inputs = [Tensor.declared_by(info) for info in model.graph.input]
    outputs = [Tensor.declared_by(info) for info in model.graph.output]
    prefix_names(model.graph, "full/")
    before, after = NodeList("fill"), NodeList("trim")
    count = before.batch_size(inputs[0].name)
    every_row = before.integers(range(batch))
    rows = before.add("Sub", every_row, before.add("Mul", before.add("Div", every_row, count), count))
    for tensor in inputs:
        before.add("Gather", tensor.name, rows, output=f"full/{tensor.name}")
    for tensor in outputs:
        after.add("Slice", f"full/{tensor.name}", after.integers([0]), count, after.integers([0]), output=tensor.name)
    before.surround(model.graph, after)
    return extract(model, [each.declaration() for each in inputs], [each.declaration() for each in outputs])
