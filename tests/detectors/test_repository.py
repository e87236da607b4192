"""What export does to the folder that it is given."""

import json
import signal
import subprocess
import sys

import pytest

from boxsieve.detectors import repository
from tests.detectors.repositories import export, run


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


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_earlier_export_is_replaced_whole(can_exchange, yolo_file, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(repository, "_exchange", lambda *_: False)
    (tmp_path / "models").mkdir()
    (tmp_path / "link").symlink_to("models")
    export(yolo_file, tmp_path / "models", "--name", "first")

    export(yolo_file, tmp_path / "link", "--name", "second")

    assert {path.name for path in tmp_path.iterdir()} == {"models", "link"}
    assert contents(tmp_path / "models") == contents(export(yolo_file, tmp_path / "fresh", "--name", "second"))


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
def test_an_interrupted_export_leaves_the_earlier_one_whole(number, yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "models", "--name", "first")
    before = contents(out)
    interrupt = f"""
import onnx, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
onnx.save = lambda *_: signal.raise_signal({number})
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
