"""The package stays light to import, and its layers depend on each other in one direction."""

import ast
import graphlib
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
    names = (name.split(".") for name in _imported_names(path))
    return {parts[1] for parts in names if parts[0] == "boxsieve" and len(parts) > 1 and parts[1] in RANKS}


def test_imports_point_one_way():
    wrong = {
        (path.relative_to(PACKAGE).as_posix(), imported)
        for layer in RANKS
        for path in (PACKAGE / layer).rglob("*.py")
        for imported in _imported_layers(path)
        if RANKS[imported] > RANKS[layer] or {layer, imported} == {"cpu", "cuda"}
    }
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    imports = {
        name: {each for each in _imported_names(path) if each in modules} - {name} for name, path in modules.items()
    }
    assert imports["boxsieve.core.plan"] > {"boxsieve.core.job"}
    graphlib.TopologicalSorter(imports).prepare()  # its error shows the circle


def _imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
