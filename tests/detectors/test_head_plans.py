"""The nodes that each layout appends, through TensorRT's builder."""

import onnx
import pytest

from boxsieve.repository.revisions import read_recipes
from tests.detectors import heads
from tests.detectors.pyramid_heads import Pyramid, best_class_rows, undecoded
from tests.detectors.repositories import AS_YOLO, export
from tests.detectors.test_own_head import write_faces
from tests.detectors.test_real_plans import PRECISIONS, check_plan
from tests.detectors.tiny_detectors import save

TINY = {
    "yolox": (undecoded, "a", "--layout yolox --pixel-range 1"),
    "rows": (best_class_rows, "a", "--layout rows --classes 0 2"),
    "softmax": (
        lambda head, raw: (head.corners(raw), raw[..., 5:]),
        "bs",
        "--box-format xyxy --score-format softmax --no-nms --background-class 2 --classes 1",
    ),
}


def check_built(path, *flags):
    out = export(path, path.with_name("models"), "--target", "tensorrt", *AS_YOLO, *flags)
    (recipe,) = read_recipes(out)
    check_plan(out, recipe)


@PRECISIONS
@pytest.mark.parametrize("layout", TINY)
def test_a_layouts_plan_builds(layout, precision, tmp_path):
    finish, outputs, flags = TINY[layout]

    check_built(save(Pyramid(finish), tmp_path / "own.onnx", outputs), *flags.split(), *precision)


@pytest.mark.parametrize("name", ["transposed", "two_heads"])
def test_a_yolo_heads_plan_builds(name, tmp_path):
    case = heads.CASES[name]()
    onnx.save(case.model, tmp_path / "own.onnx")

    check_built(tmp_path / "own.onnx", *case.flags.split())


@PRECISIONS
def test_a_head_files_plan_builds(precision, tmp_path):
    graph, head = write_faces(tmp_path)

    check_built(graph, "--head", head, *precision)
