"""Toolkits' graphs through TensorRT's builder, and then fused on the emulated GPU against the CPU's ensemble."""

from functools import partial

import pytest

from boxsieve.repository.revisions import read_recipes
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, export
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.detectors.test_nms_nodes import GRAPHS, ONE
from tests.detectors.test_real_plans import check_plan
from tests.detectors.toolkit_graphs import PIXELS, TARGET_SIZES, mmdeploy, rt_detr, save_with_inputs

NAMES = ("nas_flat", "nas_batch", "paddle", "paddle_plus_one", "yolov7", "centres")
KINDS = {name: (*GRAPHS[name][:2], "abcd"[: GRAPHS[name][2]]) for name in NAMES} | {
    "mmdeploy": (partial(mmdeploy, topk=20, background=0), ONE, "dlr"),
    "rt_detr": (rt_detr, ONE | TARGET_SIZES, ["labels", "boxes", "scores"]),
    "grey": (lambda x: GRAPHS["nas_flat"][0](x.repeat(1, 3, 1, 1)), {"pixels": PIXELS[:, :1]}, "a"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_builds_and_works_fused(kind, gpu, tmp_path):
    forward, inputs, outputs = KINDS[kind]
    path = save_with_inputs(forward, tmp_path / "m.onnx", inputs, outputs, dynamic=kind != "nas_batch")
    request = as_request(encode(photo("coffee", 144, 128)))
    pixels = *AS_YOLO, "--resize", "stretch"

    out = export(path, tmp_path / "gpu", *pixels, "--target", "tensorrt", "--fuse")

    for recipe in read_recipes(out):
        check_plan(out, recipe)
    on_gpu, on_cpu = (EmulatedServer(each).ask("m", request) for each in (out, export(path, tmp_path / "cpu", *pixels)))
    assert_same_detections(detections_of(on_gpu), detections_of(on_cpu))
