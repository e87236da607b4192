"""The examples of docs/detectors.md, with small stand-ins for the files that they name."""

import json
import re
import shlex

import numpy as np
import pytest

from boxsieve.launcher.server import Server
from tests.deploy.commands import parse
from tests.detectors.repositories import ROOT, check_repository, run
from tests.detectors.samples import photo
from tests.detectors.tiny_detectors import add_plugin_node, save_constant_graph, yolo_values

MANUAL = (ROOT / "docs" / "detectors.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line.replace("scripts/demo.sh", "boxsieve demo").removesuffix("&"), comments=True)
    for block in re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    for line in block.splitlines()
    if not line.startswith("models/build_plans.sh")  # test_plans.py runs it
]
OWN_EXPORTS = [words for words in COMMANDS if words[1] == "export" and words[2].endswith(".onnx")]
ANY_SIZE = (1, 3, "height", "width")


def write_stand_in(path):
    pair = {"b": np.full((1, 50, 4), 20), "s": np.full((1, 50, 2), 0.5)}
    outputs, settings = {
        "end2end": (pair, {}),
        "dynamic": (pair, {"input_shape": ANY_SIZE}),
        "yolo11n": ({"output0": yolo_values(1, 6, 50, axis=1)}, {"metadata": {"names": {0: "ant", 1: "bee"}}}),
        "pose": ({"output0": yolo_values(1, 56, 50, axis=1)}, {"input_shape": ANY_SIZE}),
        "ssd": (pair | {"b": pair["b"] / 40}, {}),
    }[path.stem]
    save_constant_graph(path, outputs, **settings)
    if outputs is pair:
        add_plugin_node(path, score_threshold=0.25, iou_threshold=0.5, max_output_boxes=10)


@pytest.mark.parametrize("words", OWN_EXPORTS, ids=shlex.join)
def test_every_export_of_an_onnx_file_runs(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_in(tmp_path / words[2])
    (tmp_path / "names.txt").write_text("ant\nbee\n")

    assert run(*words[1:]) == 0

    check_repository(tmp_path / "models")


def test_the_first_example_runs_and_json_has_the_keys_shown(yolo_file, tmp_path, monkeypatch, capsys):
    export, serve, detect = COMMANDS[:3]
    found, failed = map(json.loads, re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1].splitlines())
    monkeypatch.chdir(tmp_path)
    photo("coffee").save("photo.jpg")
    (tmp_path / "b.txt").write_text("notes")

    assert run("export", yolo_file, "--name", *export[2:]) == 0
    with Server(parse(serve).repositories) as server:
        assert run(*detect[1:], "--url", server.grpc_url) == 0
        capsys.readouterr()
        assert run("detect", "b.txt", *detect[2:], "--url", server.grpc_url, "--json") == 1

    assert (tmp_path / "pictures" / "photo_boxes.jpg").is_file()
    text_line, photo_line = map(json.loads, capsys.readouterr().out.splitlines())
    assert text_line == failed
    assert (list(photo_line), list(photo_line["detections"][0])) == (list(found), list(found["detections"][0]))
