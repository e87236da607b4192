"""The examples of docs/pytorch-and-tensorrt.md."""

import re
import runpy
from pathlib import Path

import pytest

from tests.devices import gpu_device

MANUAL = (Path(__file__).parents[2] / "docs" / "pytorch-and-tensorrt.md").read_text()
EXAMPLES = dict(
    zip(("compile", "onnx", "tensorrt"), re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), strict=True)
)


def run(name, folder):
    path = folder / "example.py"  # torch's tracers read the source of what they trace
    path.write_text(EXAMPLES[name])
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", ["compile", "onnx"])
def test_a_torch_example_runs(name, tmp_path):
    run(name, tmp_path)


def test_the_tensorrt_example_builds_a_plan(tmp_path):
    pytest.importorskip("tensorrt")
    gpu_device()
    assert run("tensorrt", tmp_path)["plan"] is not None
