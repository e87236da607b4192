"""The examples of the pages on detectors, with small stand-ins for the files that they name."""

import json
import re
import shlex

import numpy as np
import pytest

from boxsieve.detectors.sources.layouts import LAYOUTS
from boxsieve.launcher.server import Server
from tests.deploy.commands import parse
from tests.detectors.repositories import AS_YOLO, ROOT, check_repository, run
from tests.detectors.samples import photo
from tests.detectors.tiny_detectors import add_plugin_node, save_constant_graph, yolo_values

PAGES = ("detectors", "families", "own-detectors")
MANUAL = "".join((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8") for page in PAGES)
COMMANDS = [
    shlex.split(line.replace("scripts/demo.sh", "boxsieve demo").removesuffix("&"), comments=True)
    for block in re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    for line in block.splitlines()
    if not line.startswith("models/build_plans.sh")  # test_plans.py runs it
]
OWN_EXPORTS = [words for words in COMMANDS if words[1] == "export" and words[2].endswith(".onnx")]
OWN_EXPORTS = [words for words in OWN_EXPORTS if "--head" not in words]  # test_own_head.py runs that one
ANY_SIZE = (1, 3, "height", "width")


def write_stand_in(path):
    pair = {"b": np.full((1, 50, 4), 20), "s": np.full((1, 50, 2), 0.5)}
    outputs, settings = {
        "end2end": (pair, {}),
        "dynamic": (pair, {"input_shape": ANY_SIZE}),
        "yolo11n": ({"output0": yolo_values(1, 6, 50, axis=1)}, {"metadata": {"names": {0: "ant", 1: "bee"}}}),
        "pose": ({"output0": yolo_values(1, 56, 50, axis=1)}, {"input_shape": ANY_SIZE}),
        "yolox_s": ({"output": np.zeros((1, 21, 7))}, {}),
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
    photo("coffee").save("street.jpg")

    assert run(*words[1:]) == 0

    check_repository(tmp_path / "models")


def test_the_first_example_runs(yolo_file, tmp_path, monkeypatch):
    export, serve, detect = COMMANDS[:3]
    monkeypatch.chdir(tmp_path)
    photo("coffee").save("photo.jpg")

    assert run("export", yolo_file, "--name", *export[2:]) == 0
    with Server(parse(serve).repositories) as server:
        assert run(*detect[1:], "--url", server.grpc_url) == 0

    assert (tmp_path / "pictures" / "photo_boxes.jpg").is_file()


def test_the_architectures_new_layout_is_served(tmp_path, monkeypatch, capsys):
    page, example = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"## Adding a family.*?```python\n(.*?)```", page, re.DOTALL)[1], example)
    monkeypatch.setitem(LAYOUTS, "corners", example["CORNERS"])
    monkeypatch.chdir(tmp_path)
    rows = np.float32([[[8, 8, 24, 32, 0, 0.75], [8, 8, 24, 31, 0, 0.5]]])
    save_constant_graph(tmp_path / "new.onnx", {"rows": rows}, input_shape=(1, 3, 64, 64))
    photo("coffee").resize((128, 128)).save("photo.jpg")
    flags = *AS_YOLO, "--layout", "corners", "--fuse", "--score-threshold", 0.25

    assert run("export", "new.onnx", "--out", "models", *flags) == 0
    with Server([tmp_path / "models"]) as server:
        capsys.readouterr()
        assert run("detect", "photo.jpg", "--model", "new", "--url", server.grpc_url, "--json") == 0

    (found,) = json.loads(capsys.readouterr().out)["detections"]
    assert (found["box"], found["class_id"], found["score"]) == ([16, 16, 48, 64], 1, 0.75)
