"""`bench --serving --device cuda`, on the emulated device, and the targets beside a GPU's figures."""

import json

import pytest
import torch

from boxsieve.bench import gpu_rig, gpu_serving
from boxsieve.bench.gpu_targets import beside_targets
from boxsieve.cli.main import main
from boxsieve.tensorrt.driver import has_gpu
from tests import emulator
from tests.cuda.emulated_rig import EMULATED_RIG

COMMAND = ["bench", "--serving", "--device", "cuda"]


def refused(*_):
    raise RuntimeError("no handle")


def test_both_forms_and_the_tensor_model_are_measured_and_the_runtime_is_named(tmp_path, monkeypatch, capsys):
    rig = EMULATED_RIG._replace(transports={**EMULATED_RIG.transports, gpu_rig.CUDA_MEMORY: refused})
    monkeypatch.setattr(gpu_rig, "this_machine", lambda: rig)
    monkeypatch.setattr(gpu_serving, "_TURNS_PER_ROUND", 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "emulated")
    results, chart = tmp_path / "serving.json", tmp_path / "serving.svg"

    with emulator.install():
        status = main([*COMMAND, "--concurrency", "2", "--seconds", "1", "--json", str(results), "--chart", str(chart)])

    assert status == 0
    written, printed = json.loads(results.read_text()), capsys.readouterr()
    points = {(name, model) for name in ("photos", "1080p") for model in ("fused", "ensemble")}
    for table in ("latency", "photo_load"):
        assert {(row["input"], row["model"]) for row in written[table]} == points
    assert [row["model"] for row in written["gpu_memory"]] == ["fused", "ensemble"]
    alone, served = written["gpu_tensor"]
    assert served["transport"] == "system shared memory"
    assert [row["measured"] for row in written["gpu_targets"]] == [served["median_ms"] - alone["median_ms"]]
    assert "torch, in TensorRT's place" in printed.out
    assert "Not measured with CUDA shared memory: no handle" in printed.err
    assert "<svg" in chart.read_text()


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_the_command_says_so(capsys):
    assert main(COMMAND) == 1
    assert "NVIDIA driver" in capsys.readouterr().err


def test_each_target_is_met_or_missed():
    keys = ("input", "batch", "peer", "replay_ms", "times_faster")
    workloads = [
        ("rpn", 1, "torchvision", 0.125, 3),
        ("rpn", 8, "torchvision", 0.5, 10),
        ("rpn", 32, "torchvision", 0.5, 10),
        ("roi_head", 8, "torchvision", 0.0625, 9),
        ("dense 0.001", 1, "ONNX Runtime", 0.0625, 50),
        ("dense 0.001", 8, "ONNX Runtime", 0.0625, 50),
        ("crowd", 1, "ONNX Runtime", 1, 1),
    ]
    requests = [{"model": "alone"}, *({"over_network_ms": ms, "runtime": "TensorRT"} for ms in (0.9, 1.1))]

    rows = beside_targets({"workloads": [dict(zip(keys, x, strict=True)) for x in workloads], "gpu_tensor": requests})

    assert [(row["target"].split()[-1], row["measured"], row["verdict"]) for row in rows] == [
        ("150", 125, "met"),
        ("300", 500, "MISSED"),
        ("10", 10, "met"),
        ("100", 62.5, "met"),
        ("10", 9, "MISSED"),
        ("50", 62.5, "MISSED"),
        ("100", 62.5, "met"),
        ("1", 0.9, "met"),
        ("1", 1.1, "MISSED"),
    ]
