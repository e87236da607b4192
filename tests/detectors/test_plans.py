import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from boxsieve.repository.revisions import current_revisions
from boxsieve.tensorrt.recipes import PlanRecipe
from boxsieve.tensorrt.script import build_script
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, read_configs, run
from tests.detectors.samples import channels_first, photo
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, save

# Stands in for trtexec: the "plan" is its arguments, one per line.
RECORDER = """#!/bin/sh
for word; do case $word in --saveEngine=*) plan=${word#*=};; esac; done
printf '%s\\n' "$@" > "$plan"
eval "${MEANWHILE:-}"
exit "${STATUS:-0}"
"""


@pytest.fixture
def run_script(tmp_path):
    recorder = tmp_path / "tools" / "trtexec"
    recorder.parent.mkdir()
    recorder.write_text(RECORDER)
    recorder.chmod(0o755)

    def run_script(repository, *words, **environment):
        environment = {"PATH": f"{recorder.parent}:{os.defpath}", **environment}
        return subprocess.run([repository / "build_plans.sh", *words], env=environment, capture_output=True, text=True)

    return run_script


def test_the_script_builds_each_missing_plan_wherever_the_repository_is(yolo_file, run_script, tmp_path):
    exported = export(yolo_file, tmp_path / "models", *FOR_TENSORRT, "--max-batch-size", 4)
    moved = exported.rename(tmp_path / "it's $HOME; moved")
    plan = moved / "yolo_network" / "1" / "model.plan"

    assert run_script(moved, STATUS="3").returncode == 3
    assert not plan.exists()
    assert run_script(moved, "--noTF32").returncode == 0
    assert "already built" in run_script(moved, STATUS="3").stdout

    assert plan.read_text().splitlines() == [
        "--onnx=yolo_network/1/model.onnx",
        "--saveEngine=yolo_network/1/model.plan.partial",
        "--stronglyTyped",
        "--skipInference",
        "--minShapes=images:1x3x64x96",
        "--optShapes=images:4x3x64x96",
        "--maxShapes=images:4x3x64x96",
        "--noTF32",
    ]
    assert read_configs(moved)["yolo_network"].max_batch_size == 4


def test_the_script_rebuilds_on_request_and_copies_follow(run_script, tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first" / "model.onnx").touch()
    (tmp_path / "build_plans.sh").write_text(build_script([PlanRecipe("first", {}, 1, ["it's/1", "-n"])]))
    (tmp_path / "build_plans.sh").chmod(0o755)
    plan, *copies = (tmp_path / folder / "model.plan" for folder in ("first", "it's/1", "-n"))

    assert run_script(tmp_path, "--old").returncode == 0
    copies[0].unlink()
    assert run_script(tmp_path, "--ignored").returncode == 0
    assert run_script(tmp_path, "--rebuild", "--failed", STATUS="3").returncode == 3
    assert [each.read_text().split()[-1] for each in (plan, *copies)] == ["--old"] * 3

    assert run_script(tmp_path, "--rebuild", "--new").returncode == 0

    assert plan.read_text().split()[-2:] == ["--skipInference", "--new"]
    assert all(each.samefile(plan) for each in copies)
    assert not list(tmp_path.rglob("*.partial"))


def test_the_script_takes_a_folders_name_as_text(run_script, tmp_path):
    folder = "a'b $(touch ran) `touch ran`"
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "model.onnx").touch()
    (tmp_path / "build_plans.sh").write_text(build_script([PlanRecipe(folder, {}, 1)]))
    (tmp_path / "build_plans.sh").chmod(0o755)

    assert run_script(tmp_path).returncode == 0

    assert "Shapes" not in (tmp_path / folder / "model.plan").read_text()
    assert not (tmp_path / "ran").exists()


def test_a_plan_of_the_script_counts_as_ours_unless_its_graph_changed_meanwhile(yolo_file, run_script, tmp_path):
    out = export(yolo_file, tmp_path / "models", *FOR_TENSORRT, "--fuse")
    assert run_script(out, "--old").returncode == 0
    assert current_revisions(out)["yolo"].users_files() == []

    result = run_script(out, "--rebuild", "--new", MEANWHILE="echo >> yolo/1/network/model.onnx")

    assert "changed during the build" in result.stderr
    assert (out / "yolo/1/network/model.plan").read_text().split()[-1] == "--old"


def test_the_script_says_where_to_find_trtexec(yolo_file, run_script, tmp_path):
    result = run_script(export(yolo_file, tmp_path / "models", *FOR_TENSORRT), TRTEXEC=str(tmp_path / "missing"))

    assert result.returncode == 1
    assert "run this in NVIDIA's Triton image, or set TRTEXEC" in result.stderr


def test_without_tensorrt_the_error_says_how_to_get_it(yolo_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)

    assert run("export", yolo_file, "--out", tmp_path / "models", "--target", "tensorrt") == 1

    message = capsys.readouterr().err
    assert "pip install tensorrt" in message
    assert "--no-build" in message


def test_half_precision_covers_the_convolutions_but_not_the_boxes(yolo_file, tmp_path):
    path = export(yolo_file, tmp_path / "models", *FOR_TENSORRT, "--fp16") / "yolo_network" / "1" / "model.onnx"
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    halves = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    pixels = channels_first(photo("coffee", WIDTH, HEIGHT))[None]

    (result,) = onnxruntime.InferenceSession(path).run(None, {"images": pixels})

    in_half = [node.op_type for node in graph.node if node.output[0] in halves and node.op_type != "Constant"]
    assert in_half == ["Cast", "Conv", "Sigmoid", "Mul", "Conv"]
    np.testing.assert_allclose(
        result, onnxruntime.InferenceSession(yolo_file).run(None, {"pixels": pixels})[0], atol=0.1
    )


def test_half_precision_leaves_a_product_of_coordinates_alone(tmp_path):
    to_corners = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    model = TinyHead(lambda xy, wh, logits, _: (torch.cat([xy + 4096, wh], 2) @ to_corners, logits.sigmoid()))
    path = save(model, tmp_path / "far.onnx", ["b", "s"])
    export(path, tmp_path / "models", *FOR_TENSORRT, *AS_YOLO, "--fp16", "--box-format", "xyxy")
    pixels = channels_first(photo("coffee", WIDTH, HEIGHT))[None]

    session = onnxruntime.InferenceSession(tmp_path / "models" / "far_network" / "1" / "model.onnx")

    np.testing.assert_allclose(session.run(["boxes"], {"images": pixels})[0], model(torch.tensor(pixels))[0], atol=0.2)
