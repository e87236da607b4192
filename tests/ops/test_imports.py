"""The package stays light to import, and its layers depend on each other in one direction."""

import ast
import subprocess
import sys
from pathlib import Path

import boxsieve

PACKAGE = Path(boxsieve.__file__).parent
LAYERS = [
    {"core"},
    {"cpu", "cuda"},
    {"ops"},
    {"torch", "tensorrt", "photos"},
    {"client"},
    {"evaluation"},
    {"steps"},
    {"backend", "configs"},
    {"repository"},
    {"launcher", "detectors"},
    {"bench"},
    {"cli"},
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def test_importing_and_calling_loads_no_framework():
    program = "import sys, boxsieve; boxsieve.nms([[0.0, 0, 1, 1]], [1.0], 0.5); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "boxsieve.ops" in loaded
    assert not loaded & {"torch", "cupy", "tensorrt", "tensorrt_bindings", "onnx", "onnxruntime", "boxsieve.cuda"}
    assert not loaded & {"PIL", "cv2", "tritonclient", "tqdm", "nanoarrow"}  # the library needs no extra


def _imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "boxsieve" and len(parts) > 1 and parts[1] in RANKS:
                    yield parts[1]


def test_imports_point_one_way():
    wrong = {
        (path.relative_to(PACKAGE).as_posix(), imported)
        for layer in RANKS
        for path in (PACKAGE / layer).rglob("*.py")
        for imported in _imported_layers(path)
        if RANKS[imported] > RANKS[layer] or {layer, imported} == {"cpu", "cuda"}
    }
    # Only for torch's tracers and wrappers does a public function hand its call to the custom op.
    assert wrong <= {("ops/operator.py", "torch")}
