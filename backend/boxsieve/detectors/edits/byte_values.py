"""uint8 values as floats, since TensorRT has uint8 only as an input or output."""

import numpy as np
import onnx
from onnx import numpy_helper

from boxsieve.detectors.graphs import MOVE_VALUES, NodeList, attributes_of, constants_of, extract, with_nodes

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


def with_bytes_as_floats(model: onnx.ModelProto) -> onnx.ModelProto:
    """The floats still wrap and round as uint8 does."""
    graph, rewritten = model.graph, NodeList("bytes")
    constants = constants_of(graph)
    byte_inputs = [info.name for info in graph.input if info.type.tensor_type.elem_type == onnx.TensorProto.UINT8]
    floats = {name: rewritten.cast(name, np.float32) for name in byte_inputs}  # uint8 tensor -> its float copy

    def float_of(name: str) -> str:
        if name in constants:
            return rewritten.constant(numpy_helper.to_array(constants[name]).astype(np.float32))
        return name and (floats.get(name) or rewritten.cast(name, np.float32))

    for node in graph.node:
        values = _BYTE_OPERANDS.get(node.op_type, slice(0))
        reads_bytes = not floats.keys().isdisjoint(node.input[values])
        casts_to_bytes = node.op_type == "Cast" and attributes_of(node)["to"] == onnx.TensorProto.UINT8
        converted = onnx.NodeProto()
        converted.CopyFrom(node)
        if reads_bytes:
            converted.input[values] = [float_of(name) for name in node.input[values]]
        if casts_to_bytes:
            results = {node.output[0]: converted.input[0] if reads_bytes else _as_byte(rewritten, node.input[0])}
        elif reads_bytes and node.op_type not in _BYTES_TO_OTHER_TYPES:
            names = node.output if node.op_type == "Split" else node.output[:1]
            results = {name: f"bytes/of/{name}" for name in names}
            converted.output[: len(names)] = list(results.values())
            rewritten.nodes.append(converted)
            if node.op_type in _BYTE_ARITHMETIC:
                results = {names[0]: _as_byte(rewritten, converted.output[0], saturate=node.op_type == "Resize")}
        else:
            rewritten.nodes.append(converted)
            continue
        floats |= results
        for name, result in results.items():  # for the outputs, and operators that are not known here
            rewritten.cast(result, np.uint8, output=name)

    if not floats:
        return model
    # This drops the casts that nothing reads.
    return extract(with_nodes(model, rewritten.nodes), list(graph.input), list(graph.output))


def _as_byte(nodes: NodeList, name: str, saturate: bool = False) -> str:
    """Return, as a float, what a uint8 would keep of a value."""
    whole = nodes.cast(nodes.cast(name, np.int32), np.float32)
    if saturate:
        return nodes.add("Min", nodes.add("Relu", whole), nodes.constant(np.float32(255)))
    span = nodes.constant(np.float32(256))
    return nodes.add("Sub", whole, nodes.add("Mul", nodes.add("Floor", nodes.add("Div", whole, span)), span))
