"""Reading ONNX graphs, and the parts that edits are made of."""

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


def in_words(info: onnx.ValueInfoProto, without_prefix: str = "") -> str:
    element_type = onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type).lower()
    return f"{info.name.removeprefix(without_prefix)!r} {element_type} {list(declared_shape(info))}"


def opset_of(model: onnx.ModelProto) -> int:
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=1)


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


def with_nodes(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    """Return a copy that has these nodes in place of its own."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.graph.ClearField("node")
    result.graph.node.extend(nodes)
    return result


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


def with_node(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.ModelProto:
    """Return a copy in which `node` makes its outputs, without the nodes that nothing needs any more."""
    changed = with_nodes(model, [node if each.output == node.output else each for each in model.graph.node])
    return extract(changed, list(model.graph.input), list(model.graph.output))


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

    def floats(self, values: float | Sequence[float] | np.ndarray) -> str:
        return self.constant(np.array(values, np.float32))

    def columns(self, name: str, start: int, stop: int) -> str:
        """`name[:, :, start:stop]`, from opset 10 on."""
        return self.add("Slice", name, *(self.integers([each]) for each in (start, stop, 2)))

    def cast(self, name: str, dtype: np.dtype | type, output: str | None = None) -> str:
        return self.add("Cast", name, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def batch_size(self, name: str) -> str:
        """As a tensor of shape [1]."""
        return self.add("Gather", self.add("Shape", name), self.integers([0]))
