"""What export does to the folder that it is given."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxsieve.detectors import export as exporting
from boxsieve.detectors import repository
from boxsieve.detectors.options import Options
from boxsieve.launcher.server import Server
from boxsieve.tensorrt.script import read_recipes
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, run
from tests.detectors.samples import photo

RELEASED = ROOT / "tests" / "released" / "2d2f954"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export_in_a_process(preamble, *words):
    script = f"import os, sys\n{preamble}\nfrom boxsieve.cli.main import main\nsys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, "export", *words], capture_output=True, text=True)


def test_the_marker_has_a_format_version_and_no_file_names_its_folder(yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "new" / "models", "--target", "tensorrt", "--no-build")

    marker = json.loads((out / "boxsieve.json").read_text())
    assert {"format_version": 1, "ensemble": "yolo", "target": "tensorrt"}.items() <= marker.items()
    assert not any(bytes(tmp_path) in content for content in contents(out).values())
    assert out.stat().st_mode == out.parent.stat().st_mode


def model_files(folder):
    return {path: content for path, content in contents(folder).items() if len(path.parts) > 1}


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize(("earlier", "later"), [(FOR_TENSORRT, ["--fuse"]), (["--fuse"], FOR_TENSORRT)])
def test_only_the_same_name_is_replaced(can_exchange, earlier, later, yolo_file, tmp_path, monkeypatch, capsys):
    if not can_exchange:
        monkeypatch.setattr(repository, "_exchange", lambda *_: False)
    (tmp_path / "models").mkdir()
    (tmp_path / "link").symlink_to("models")
    export(yolo_file, tmp_path / "models", "--name", "a", *earlier)
    export(yolo_file, tmp_path / "models", "--name", "a_2")
    said = capsys.readouterr().err
    assert "Kept a in" in said
    assert "Replaced" not in said

    export(yolo_file, tmp_path / "link", "--name", "a", *later)

    said = capsys.readouterr().err
    assert "Replaced the earlier a in" in said
    assert "Kept a_2 in" in said
    assert {path.name for path in tmp_path.iterdir()} == {"models", "link"}
    export(yolo_file, tmp_path / "fresh", "--name", "a_2")
    assert contents(tmp_path / "models") == contents(export(yolo_file, tmp_path / "fresh", "--name", "a", *later))


def test_a_released_export_keeps_its_files_uncopied_and_its_recipes(yolo_file, tmp_path):
    out = shutil.copytree(RELEASED / "yolo_tensorrt", tmp_path / "models")
    plan = out / "yolo_network" / "1" / "model.plan"
    plan.write_text("built")
    (out / "yolo_nms" / "config.pbtxt").rename(tmp_path / "nms.pbtxt")
    (out / "yolo_nms" / "config.pbtxt").symlink_to(tmp_path / "nms.pbtxt")
    before, inode, recipes = model_files(out), plan.stat().st_ino, read_recipes(out)
    fused = ("--name", "fused", "--fuse", *FOR_TENSORRT)

    export(yolo_file, out, "--name", "other", *FOR_TENSORRT)
    export(yolo_file, out, *fused)
    export(yolo_file, out, "--name", "other")

    assert before.items() < model_files(out).items()
    assert plan.stat().st_ino == inode
    assert (out / "yolo_nms" / "config.pbtxt").is_symlink()
    assert read_recipes(out) == recipes + read_recipes(export(yolo_file, tmp_path / "alone", *fused))
    script = subprocess.run([out / "build_plans.sh"], env={"TRTEXEC": "absent"}, capture_output=True, text=True)
    assert "yolo_network/1/model.plan is already built" in script.stdout
    assert "trtexec was not found" in script.stderr


def test_a_released_detector_and_an_added_one_are_both_served(yolo_file, tmp_path):
    out = export(yolo_file, shutil.copytree(RELEASED / "yolo", tmp_path / "models"), "--name", "added", "--fuse")
    photo("coffee").save(tmp_path / "photo.jpg")

    with Server([out]) as server:
        for name in ("yolo", "added"):
            assert run("detect", tmp_path / "photo.jpg", "--model", name, "--url", server.grpc_url) == 0


def test_a_released_detector_is_replaced_by_its_name(yolo_file, tmp_path):
    out = export(yolo_file, shutil.copytree(RELEASED / "yolo_tensorrt", tmp_path / "models"), "--fuse")

    assert contents(out) == contents(export(yolo_file, tmp_path / "fresh", "--fuse"))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("a", "a_tensor", "model a_tensor, which belongs to a in"),
        ("a", "a_nms", "model a_nms, which belongs to a in"),
        ("a_nms", "a", "model a_nms, which belongs to a_nms in"),
        ("a", "build_plans.sh", "the name of a file in the repository"),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_colliding_name_is_refused_before_any_plan(first, second, cause, target, yolo_file, tmp_path, capsys):
    out = export(yolo_file, tmp_path / "models", "--name", first)
    before = contents(tmp_path)

    assert run("export", yolo_file, "--out", out, "--name", second, "--target", target) == 1

    said = capsys.readouterr().err
    assert cause in said
    assert "Building" not in said
    assert contents(tmp_path) == before


def test_a_deleted_detector_is_forgotten(yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "models", "--name", "gone", *FOR_TENSORRT)
    for model in list(out.glob("gone*")):
        shutil.rmtree(model)

    assert contents(export(yolo_file, out)) == contents(export(yolo_file, tmp_path / "fresh"))


def test_exports_that_end_at_once_all_stay(yolo_file, tmp_path, monkeypatch):
    names = ["a", "b", "c", "d"]
    together = threading.Barrier(len(names), timeout=60)
    monkeypatch.setattr(exporting, "write_marker", lambda *words: (repository.write_marker(*words), together.wait()))

    def add(name):
        exporting.export(str(yolo_file), tmp_path / "models", Options(), name=name, target="tensorrt", build=False)

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(add, names))

    assert sorted(repository.read_marker(tmp_path / "models")["detectors"]) == names
    assert sorted(each.folder for each in read_recipes(tmp_path / "models")) == [f"{n}_network/1" for n in names]


@pytest.mark.parametrize(
    ("exported_before", "file", "text", "cause"),
    [
        (False, "notes.txt", "", "export did not write it"),
        (False, "boxsieve.json", '{"my": "settings"}', "export did not write it"),
        (True, "my_model/config.pbtxt", "", "holds my_model, which export did not write"),
        (True, "boxsieve.json", '{"format_version": 2}', "has format version 2"),
    ],
)
def test_other_peoples_files_are_never_overwritten(exported_before, file, text, cause, yolo_file, tmp_path, capsys):
    out = export(yolo_file, tmp_path / "models") if exported_before else tmp_path / "models"
    (out / file).parent.mkdir(exist_ok=True)
    (out / file).write_text(text)
    before = contents(tmp_path)

    assert run("export", yolo_file, "--out", out) == 1

    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_current_folder_is_not_replaced_under_the_shell(yolo_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert run("export", yolo_file, "--out", ".") == 1

    assert "export to a folder inside it" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("during", ["onnx.save", "repository.link_or_copy"])
def test_an_interrupted_export_leaves_the_earlier_one_whole(during, number, yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "models", "--name", "first")
    before = contents(out)
    interrupt = f"""
import onnx, signal
from boxsieve.detectors import repository
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
{during} = lambda *_: signal.raise_signal({number})
"""

    result = export_in_a_process(interrupt, yolo_file, "--out", out)

    assert result.returncode == (-number if number == signal.SIGKILL else 128 + number), result.stderr
    assert contents(out) == before
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == [out]


def test_only_the_built_in_detectors_need_torch(yolo_file, tmp_path):
    without_torch = "sys.modules['torch'] = None"

    own = export_in_a_process(without_torch, yolo_file, "--out", tmp_path / "own")
    built_in = export_in_a_process(without_torch, "detr", "--out", tmp_path / "detr")

    assert own.returncode == 0, own.stderr
    assert built_in.returncode == 1
    assert "torch is not installed: add boxsieve's 'export' extra" in built_in.stderr
