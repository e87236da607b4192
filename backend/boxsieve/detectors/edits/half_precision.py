"""FP16 as a rewrite of the graph, since TensorRT 11 has no builder flag for it.

Convolutions and matrix products run in FP16, and so do the cheap layers between two of them. The rest stays FP32:
inputs and outputs, softmax, normalisation, RoIAlign, and everything after the last product, because FP16 cannot
hold a coordinate above 1,024 to better than a pixel.
"""

import copy

import numpy as np
import onnx
from onnx import numpy_helper

from boxsieve.detectors.graphs import NodeList, constants_of, extract, trace_back, with_nodes

_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_ALL_INPUTS_ARE_VALUES = _PRODUCTS | {"Add", "Concat", "Mul"}
_FIRST_INPUT_IS_VALUES = frozenset(
    {
        *("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool"),
        *("Flatten", "Identity", "Reshape", "Resize", "Slice", "Split", "Transpose"),
    }
)
_LARGEST_HALF = float(np.finfo(np.float16).max)


def to_half_precision(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    constants = constants_of(graph)
    floats = _float_tensors(model)
    products = [node for node in graph.node if node.op_type in _PRODUCTS]
    _, feeds_product = trace_back(graph, [name for node in products for name in node.input])
    rewritten = NodeList("half")
    halves: dict[str, str] = {}  # FP32 tensor -> its FP16 copy
    computed_in_half: set[str] = set()

    def runs_in_half(node: onnx.NodeProto, values: list[str]) -> bool:
        if not values or not floats.issuperset(values) or any(_overflows(constants.get(name)) for name in values):
            return False
        if node.op_type in _PRODUCTS:
            return True
        variables = {name for name in values if name not in constants}
        return bool(variables) and variables <= computed_in_half and not feeds_product.isdisjoint(node.output)

    def half_of(name: str) -> str:
        if name not in halves and name in constants:
            halves[name] = rewritten.constant(numpy_helper.to_array(constants[name]).astype(np.float16))
        elif name not in halves:
            halves[name] = rewritten.cast(name, np.float16)
        return halves[name]

    for node in graph.node:
        values = _value_inputs(node)
        if not runs_in_half(node, values):
            rewritten.nodes.append(node)
            continue
        converted = onnx.NodeProto()
        converted.CopyFrom(node)
        converted.input[: len(values)] = [half_of(name) for name in values]
        results = [name for name in node.output if name in floats]
        converted.output[:] = [f"half/of/{name}" if name in results else name for name in node.output]
        rewritten.nodes.append(converted)
        for name in results:  # `extract` drops the casts that nothing reads
            halves[name] = f"half/of/{name}"
            computed_in_half.add(name)
            rewritten.cast(halves[name], np.float32, output=name)

    return extract(with_nodes(model, rewritten.nodes), list(graph.input), list(graph.output))


def with_real_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """For a trial on ONNX Runtime, which computes FP16 layers in FP32 and drops the casts between them.

    That hides rounding and overflow. It does keep FP16 through two copies in a row, so each product gets those.
    """
    halves = {x.name for x in _inferred(model).value_info if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    rewritten = NodeList("rounded")
    for node in model.graph.node:
        rewritten.nodes.append(copy.deepcopy(node))
        if node.op_type in _PRODUCTS and (result := node.output[0]) in halves:
            rewritten.nodes[-1].output[0] = unrounded = f"rounded/from/{result}"
            rewritten.add("Concat", rewritten.add("Concat", unrounded, axis=0), axis=0, output=result)
    return with_nodes(model, rewritten.nodes)


def _inferred(model: onnx.ModelProto) -> onnx.GraphProto:
    return onnx.shape_inference.infer_shapes(model).graph


def _value_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the leading inputs that share the node's precision, unlike sizes and scales."""
    if node.op_type in _ALL_INPUTS_ARE_VALUES:
        return [name for name in node.input if name]
    return [node.input[0]] if node.op_type in _FIRST_INPUT_IS_VALUES else []


def _float_tensors(model: onnx.ModelProto) -> set[str]:
    graph = _inferred(model)
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name for name, element_type in types.items() if element_type == onnx.TensorProto.FLOAT}


def _overflows(constant: onnx.TensorProto | None) -> bool:
    return constant is not None and bool(np.abs(numpy_helper.to_array(constant)).max(initial=0) > _LARGEST_HALF)
