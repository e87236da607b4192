"""An exported model accepts a full batch of its own network's outputs, or export says why it cannot."""

import numpy as np
import pytest

from boxsieve.launcher.server import Server
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, parameters_of, read_configs, run
from tests.detectors.tiny_detectors import (
    HEIGHT,
    WIDTH,
    AnySize,
    TinyHead,
    add_plugin_node,
    corners,
    save,
    save_any_size,
)
from tests.serving.live import Client

ATTRIBUTES = {"score_threshold": 2.0, "iou_threshold": 0.5, "max_output_boxes": 1000}


def plugin_graph(path, copies=1, **attributes):
    def finish(centres, sizes, logits, _):
        return corners(centres, sizes).repeat(1, copies, 1), logits.sigmoid().repeat(1, copies, 1)

    return add_plugin_node(save(TinyHead(finish), path, ["b", "s"]), **ATTRIBUTES | attributes)


def limits_of(repository):
    parameters = parameters_of(read_configs(repository)["model_nms"])
    return {name: int(value) for name, value in parameters.items() if name.startswith("limit_")}


def test_a_full_batch_of_a_large_head_is_served_and_no_more_is_admitted(tmp_path):
    repository = export(plugin_graph(tmp_path / "model.onnx", copies=5000), tmp_path / "out", *AS_YOLO)

    with Server([repository]) as server, Client(server.grpc_url) as client:
        answer = client.ask("model_tensor", {"pixels": np.zeros((8, 3, HEIGHT, WIDTH), np.float32)})

    assert answer["num_dets"].tolist() == [[0]] * 8
    assert limits_of(repository) == {"limit_comparisons": 8 * 480_000 * 3 * (100 + 1000)}


def test_the_largest_size_of_a_range_sets_the_limits(tmp_path):
    path = save_any_size(AnySize(lambda boxes, scores, _: (boxes, scores)), tmp_path / "model.onnx", ["b", "s"])
    flags = [*FOR_TENSORRT, "--size", 32, "--box-format", "xyxy", "--max-detections", 10_000, "--max-batch-size", 64]
    flags += AS_YOLO

    assert limits_of(export(path, tmp_path / "usual", *flags)) == {}
    assert limits_of(export(path, tmp_path / "range", *flags, "--size-range", 32, 800)) == {
        "limit_comparisons": 64 * 10_000 * 3 * (100 + 10_000)
    }


def test_many_detections_raise_the_limit_on_outputs(tmp_path):
    repository = export(plugin_graph(tmp_path / "model.onnx", max_output_boxes=2_000_000), tmp_path / "out", *AS_YOLO)

    assert limits_of(repository) == {"limit_output_values": 7 * 2_000_000 + 1}


@pytest.mark.parametrize(("attribute", "value"), [("background_class", 3), ("box_coding", 2), ("iou_threshold", 0.0)])
def test_attributes_that_the_operator_refuses_stop_the_export(attribute, value, tmp_path, capsys):
    path = plugin_graph(tmp_path / "model.onnx", **{attribute: value})

    assert run("export", path, "--out", tmp_path / "out", *AS_YOLO) == 1
    assert f"model_nms would not work: {attribute}: expected" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
