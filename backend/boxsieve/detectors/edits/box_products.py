"""Products that decode boxes, written as multiplications and sums, so that TensorRT computes them in full FP32.

TensorRT runs an FP32 convolution or matrix product in TF32, which has FP16's 10 bits of mantissa: it rounds a
coordinate above 1,024 to a whole pixel. TF32 can only be turned off for a whole plan, and features need its speed.

Two kinds are rewritten. Export wrappers turn centres and sizes into corners with a small constant matrix. Heads with a
distribution for each side of a box (DFL, as in Ultralytics') take its mean with a constant vector or 1 x 1 convolution.
"""

import functools

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from boxsieve.detectors.graphs import MOVE_VALUES, NodeList, attributes_of, constants_of, extract, with_nodes

_LARGEST_BOX_MATRIX = 8  # rows and columns: four corners
_NEGATIVE_AXES_OPSET, _AXES_AS_INPUT_OPSET = 11, 13


def without_box_products(model: onnx.ModelProto) -> onnx.ModelProto:
    rewriter = _Rewriter(model)
    if not rewriter.rewrite():
        return model
    if rewriter.opset < _NEGATIVE_AXES_OPSET:
        return without_box_products(version_converter.convert_version(model, _NEGATIVE_AXES_OPSET))
    return extract(with_nodes(model, rewriter.nodes.nodes), list(model.graph.input), list(model.graph.output))


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.nodes = model, NodeList("exact")
        self.opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.constants = constants_of(model.graph)
        self.producers = {name: node for node in model.graph.node for name in node.output}

    def rewrite(self) -> bool:
        """Fill `nodes`, and return whether they differ from the graph's."""
        rewrites = {"Conv": self._convolution, "Gemm": self._gemm, "MatMul": self._matrix_product}
        changed = False
        for node in self.model.graph.node:
            if node.op_type in rewrites and (result := rewrites[node.op_type](node)):
                self.nodes.add("Identity", result, output=node.output[0])
                changed = True
            else:
                self.nodes.nodes.append(node)
        return changed

    def _matrix_product(self, node: onnx.NodeProto) -> str | None:
        left, right = node.input
        if (matrix := self._constant(right)) is not None:
            return self._times(left, matrix)
        matrix = self._constant(left)
        if matrix is None or not self._decodes(matrix, right) or right in self._vectors:
            return None
        values = right if matrix.ndim == 1 else self._along("Unsqueeze", right, -3)
        return self._weighted_sum(values, matrix[..., None], -2)

    def _gemm(self, node: onnx.NodeProto) -> str | None:
        settings, matrix = attributes_of(node), self._constant(node.input[1])
        if matrix is None or settings.get("transA") or {settings.get("alpha", 1), settings.get("beta", 1)} != {1}:
            return None
        product = self._times(node.input[0], matrix.T if settings.get("transB") else matrix)
        return self.nodes.add("Add", product, node.input[2]) if product and any(node.input[2:]) else product

    def _convolution(self, node: onnx.NodeProto) -> str | None:
        settings, values = attributes_of(node), node.input[0]
        weights = self._constant(node.input[1]) if self._is_distribution(values) else None
        if weights is None or weights.size != weights.shape[1]:
            return None
        if any(settings.get("pads", ())) or max(settings.get("strides", [1])) > 1:
            return None
        mean = self._weighted_sum(values, weights, 1, keepdims=1)
        return self.nodes.add("Add", mean, node.input[2]) if any(node.input[2:]) else mean

    def _times(self, values: str, matrix: np.ndarray) -> str | None:
        if not self._decodes(matrix, values) or (matrix.ndim > 2 and values in self._vectors):
            return None
        if matrix.ndim == 1:
            return self._weighted_sum(values, matrix, -1)
        weights = matrix if matrix.ndim == 2 else matrix[..., None, :, :]
        return self._weighted_sum(self._along("Unsqueeze", values, -1), weights, -2)

    def _decodes(self, matrix: np.ndarray, values: str) -> bool:
        is_vector = matrix.size == max(matrix.shape)
        return max(matrix.shape[-2:]) <= _LARGEST_BOX_MATRIX or (is_vector and self._is_distribution(values))

    def _is_distribution(self, name: str) -> bool:
        node = self.producers.get(name)
        while node is not None and node.op_type in (*MOVE_VALUES, "Cast"):
            node = self.producers.get(node.input[0])
        return node is not None and node.op_type == "Softmax"

    def _constant(self, name: str) -> np.ndarray | None:
        """Other types have no TF32."""
        values = self._folded(name)
        return values if values is not None and values.dtype == np.float32 else None

    def _folded(self, name: str) -> np.ndarray | None:
        if name in self.constants:
            return numpy_helper.to_array(self.constants[name])
        node = self.producers.get(name)
        if node is None or node.op_type not in ("Cast", "Transpose") or (values := self._folded(node.input[0])) is None:
            return None
        if node.op_type == "Cast":
            return values.astype(helper.tensor_dtype_to_np_dtype(attributes_of(node)["to"]))
        return values.transpose(attributes_of(node).get("perm"))

    @functools.cached_property
    def _vectors(self) -> set[str]:
        """MatMul treats a tensor of one axis apart. It has no batch axis, so it is no head's boxes."""
        infos = onnx.shape_inference.infer_shapes(self.model).graph.value_info
        return {info.name for info in infos if len(info.type.tensor_type.shape.dim) == 1}

    def _weighted_sum(self, values: str, weights: np.ndarray, axis: int, keepdims: int = 0) -> str:
        terms = self.nodes.add("Mul", values, self.nodes.constant(weights))
        return self._along("ReduceSum", terms, axis, keepdims=keepdims)

    def _along(self, op_type: str, name: str, axis: int, **attributes: int) -> str:
        if self.opset < _AXES_AS_INPUT_OPSET:
            return self.nodes.add(op_type, name, output=None, axes=[axis], **attributes)
        return self.nodes.add(op_type, name, self.nodes.integers([axis]), output=None, **attributes)
