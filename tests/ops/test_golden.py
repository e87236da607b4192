"""Replays the vectors recorded from the original operators."""

import json
from pathlib import Path

import numpy as np
import pytest

import boxsieve

GOLDEN = Path(__file__).parents[1] / "golden"
# ONNX's own node tests are not ours to ship, so they run only where the reference folder lies beside the clone.
ONNX_STANDARD = Path(__file__).parents[3] / "shared" / "golden" / "onnx_nms"
RENAMED = {"non_max_suppression": "tvm_nms", "all_class_nms": "tvm_all_class_nms"}
DECODED = {"rpn_rois", "rois", "box_out"}
CASES = sorted(GOLDEN.glob("*/*.npz")) + sorted(ONNX_STANDARD.glob("standard_*.npz"))


def test_every_operator_with_vectors_has_them():
    assert len({path.parent.name for path in CASES}) == 9


@pytest.mark.skipif(not ONNX_STANDARD.is_dir(), reason="needs ONNX's own cases in ../shared")
def test_the_cases_of_the_onnx_standard_are_among_them():
    assert any(path.parent == ONNX_STANDARD for path in CASES)


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_matches_the_original(device, path):
    case = np.load(path, allow_pickle=False)
    params = json.loads(str(case["params"]))
    inputs = {key[3:]: case[key] for key in case.files if key.startswith("in_")}
    expected = {key[4:]: case[key] for key in case.files if key.startswith("out_")}

    result = device.run(getattr(boxsieve, RENAMED.get(path.parent.name, path.parent.name)), **inputs, **params)

    outputs = result._asdict() if isinstance(result, tuple) else {next(iter(expected)): result}
    assert outputs.keys() == expected.keys()
    for name, array in outputs.items():
        assert (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype), name
        if name in DECODED:
            np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=2e-3, err_msg=name)
        elif name == "scores" and params.get("soft_nms_enabled"):
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(array, expected[name], err_msg=name)
