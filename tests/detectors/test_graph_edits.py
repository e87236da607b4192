"""The rewrites for TensorRT: ONNX Runtime gives the same results after them, and TensorRT builds what they write."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from boxsieve.detectors.edits.box_products import without_box_products
from boxsieve.detectors.edits.byte_values import with_bytes_as_floats
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.recipes import PlanRecipe

RANDOM = np.random.default_rng(0)
BYTE_CONSTANTS = {
    "grey": np.uint8(114),
    "bright": np.uint8(200),
    "order": np.int64([2, 1, 0]),
    "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    "twice": np.int64([1, 1, 2, 2]),
    "scales": np.float32([1, 1, 2, 2]),
    "factor": np.float32(2.5),
}
# From the uint8 `x` to the uint8 `y`.
ON_BYTES = {
    "joined": "y = Concat <axis=1> (x, x)",
    "split and joined": "a, b = Split <axis=2> (x)  y = Concat <axis=1> (b, a)",
    "channels swapped": "y = Gather <axis=1> (x, order)",
    "padded": "y = Pad (x, pads, grey)",
    "padded with nothing": "y = Pad (x, pads)",
    "tiled": "y = Tile (x, twice)",
    "pooled": "y = MaxPool <kernel_shape=[2,2]> (x)",
    "clipped": "y = Clip (x, grey, bright)",
    "chosen": "dark = Less (x, grey)  y = Where (dark, bright, x)",
    "wrapped below zero": "y = Sub (x, grey)",
    "wrapped above 255": "y = Mul (x, x)",
    "divided": "y = Div (x, grey)",
    "nearest": 'y = Resize <mode="nearest"> (x, , scales)',
    "from a mask": "dark = Less (x, grey)  mask = Cast <to=2> (dark)  y = Mul (mask, x)",
    "through integers": "wide = Cast <to=7> (x)  square = Mul (wide, wide)  y = Cast <to=2> (square)",
    "through floats": "real = Cast <to=1> (x)  less = Div (real, factor)  y = Cast <to=2> (less)",
}
WEIGHTS = {
    "matrix": RANDOM.normal(size=(4, 4)),
    "tall": RANDOM.normal(size=(4, 2)),
    "wide": RANDOM.normal(size=(2, 4)),
    "stacked": RANDOM.normal(size=(1, 4, 4)),
    "bias": RANDOM.normal(size=2),
    "bins": np.arange(16),
    "column": np.arange(16).reshape(16, 1),
    "kernel": np.arange(16).reshape(1, 16, 1, 1),
    "features": RANDOM.normal(size=(16, 16)),
}
PRODUCTS = {
    "rows": ((2, 9, 4), "y = MatMul (x, matrix)"),
    "columns": ((2, 4, 9), "y = MatMul (matrix, x)"),
    "fewer rows": ((2, 4, 9), "y = MatMul (wide, x)"),
    "a box per class": ((2, 9, 3, 4), "y = MatMul (x, tall)"),
    "a batch of matrices": ((2, 9, 4), "y = MatMul (x, stacked)"),
    "a matrix not folded": ((2, 9, 4), "m = Transpose (wide)  n = Cast <to=1> (m)  y = MatMul (x, n)"),
    "a linear layer": ((9, 4), "y = Gemm <transB=1> (x, wide, bias)"),
    "a mean by a vector": ((2, 9, 16), "p = Softmax <axis=2> (x)  y = MatMul (p, bins)"),
    "a mean by a column": ((2, 9, 16), "p = Softmax <axis=2> (x)  y = MatMul (p, column)"),
    "a mean from the left": ((2, 16, 9), "p = Softmax <axis=1> (x)  y = MatMul (bins, p)"),
    "DFL": ((2, 4, 9, 16), "p = Softmax <axis=3> (x)  t = Transpose <perm=[0,3,1,2]> (p)  y = Conv (t, kernel)"),
}


def model_of(body, values, constants, opset=17):
    kind = {"uint8": "uint8", "float32": "float"}[values.dtype.name]
    shape = ",".join(map(str, values.shape))
    header = f'<ir_version: 8, opset_import: ["" : {opset}]> g ({kind}[{shape}] x) => ({kind}[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(constants[x]), x) for x in used & set(constants))
    return model


def result_of(model, values):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})[0]


def build(model, folder):
    onnx.save(model, folder / "model.onnx")
    build_plans(folder, [PlanRecipe(".", {}, 1)])


def product(shape, body, opset=17):
    values = RANDOM.normal(size=shape).astype(np.float32)
    return model_of(body, values, {name: np.float32(each) for name, each in WEIGHTS.items()}, opset), values


@pytest.mark.parametrize("case", [*ON_BYTES, "linear"])
def test_bytes_become_floats_with_the_same_results(case, tmp_path):
    pixels = RANDOM.integers(0, 256, (2, 3, 8, 10), np.uint8)
    model = model_of(ON_BYTES.get(case, 'y = Resize <mode="linear"> (x, , scales)'), pixels, BYTE_CONSTANTS)
    expected = result_of(model, pixels)

    model = with_bytes_as_floats(model)

    actual = result_of(model, pixels)
    assert actual.dtype == np.uint8
    np.testing.assert_allclose(np.int32(actual), expected, atol=case == "linear")
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert {info.name for info in inferred if info.type.tensor_type.elem_type == onnx.TensorProto.UINT8} <= {"y"}
    build(model, tmp_path)


def test_an_operator_that_needs_bytes_still_gets_them():
    pixels = RANDOM.integers(0, 256, (2, 3, 8, 10), np.uint8)
    model = model_of(
        "t = Transpose (x)  b = BitwiseAnd (t, grey)  y = Concat <axis=0> (b, t)", pixels, BYTE_CONSTANTS, 18
    )
    expected = result_of(model, pixels)

    model = with_bytes_as_floats(model)

    np.testing.assert_array_equal(result_of(model, pixels), expected, strict=True)


@pytest.mark.parametrize("opset", [9, 12, 17])
@pytest.mark.parametrize("case", PRODUCTS)
def test_products_that_decode_boxes_become_sums_with_the_same_results(case, opset, tmp_path):
    model, values = product(*PRODUCTS[case], opset)

    exact = without_box_products(model)

    assert not {"Conv", "Gemm", "MatMul"} & {node.op_type for node in exact.graph.node}
    np.testing.assert_allclose(result_of(exact, values), result_of(model, values), atol=1e-5)
    build(exact, tmp_path)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((2, 9, 16), "y = MatMul (x, features)"),
        ((2, 9, 16), "p = Softmax (x)  y = MatMul (p, features)"),
        ((2, 16, 16), "p = Softmax (x)  y = MatMul (p, x)"),
        ((2, 16, 4, 9), "y = Conv (x, kernel)"),  # as the scores of one class
        ((4,), "v = Relu (x)  y = MatMul (matrix, v)"),
    ],
)
def test_other_products_keep_their_speed(shape, body):
    model, _ = product(shape, body)

    assert without_box_products(model) == model
