"""What export does to the folder that it is given."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from boxsieve.detectors.stored_pipeline import read_pipeline
from boxsieve.detectors.writers.files import write_models
from boxsieve.launcher.server import Server
from boxsieve.repository.manifest import sha256_of
from boxsieve.repository.revisions import all_revisions, current_revisions, read_recipes
from boxsieve.steps.plan_reference import REFERENCE_FILE
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, parameters_of, read_configs, run
from tests.detectors.tiny_detectors import TinyHead, save, with_prototypes
from tests.released.record import request_for
from tests.serving.live import Client

RELEASED = ROOT / "tests" / "released"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export_in_a_process(preamble, *words):
    script = f"import os, sys\n{preamble}\nfrom boxsieve.cli.main import main\nsys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, "export", *words], capture_output=True, text=True)


def model_files(folder):
    return {path: content for path, content in contents(folder).items() if len(path.parts) > 1}


def test_the_manifest_records_the_export_and_no_file_names_its_folder(yolo_file, tmp_path, capsys):
    out = export(yolo_file, tmp_path / "new" / "models", *FOR_TENSORRT, "--max-detections", 7)
    capsys.readouterr()

    assert run("models", out, "--json") == 0

    listed, manifest = json.loads(capsys.readouterr().out), current_revisions(out)["yolo"].manifest
    assert listed == {
        "name": "yolo",
        "revision": 1,
        "current": True,
        "source": str(yolo_file),
        "sha256": sha256_of(yolo_file),
        "exported": manifest.exported,
        "target": "tensorrt",
        "fused": False,
        "command": f"boxsieve export {yolo_file} --out DIR --target tensorrt --no-build --max-detections 7",
    }
    assert manifest.flags == {"max_detections": 7, "fp16": False}
    assert manifest.files == {str(path): sha256_of(out / path) for path in model_files(out)}
    assert json.loads((out / "boxsieve.json").read_text())["format_version"] == 2
    assert not any(bytes(tmp_path) in content for content in contents(out).values())
    assert out.stat().st_mode == out.parent.stat().st_mode == (out / "yolo").stat().st_mode
    pinned = read_configs(out)["yolo_network"].optimization
    assert pinned.HasField("input_pinned_memory") and not pinned.input_pinned_memory.enable


@pytest.mark.parametrize("flags", [["--fuse"], [*FOR_TENSORRT, "--fp16"]])
def test_a_manifest_is_enough_to_write_its_models_again(flags, tmp_path):
    metadata = {"author": "Ultralytics", "task": "segment", "names": {0: "ant", 1: "bee", 2: "cow"}}
    file = save(TinyHead(with_prototypes, extras=2), tmp_path / "a.onnx", ["output0", "output1"], metadata=metadata)
    revision = current_revisions(export(file, tmp_path / "models", *flags))["a"]

    again = write_models(
        tmp_path / "again", read_pipeline(revision), replace(revision.manifest, plans=(), pipeline=None)
    )

    written = model_files(tmp_path / "models")
    assert contents(tmp_path / "again") == {x: written[x] for x in written if x.name != REFERENCE_FILE}  # the trial's
    assert again == revision.manifest


@pytest.mark.parametrize(("earlier", "later"), [(FOR_TENSORRT, ["--fuse"]), (["--fuse"], FOR_TENSORRT)])
def test_only_the_same_name_gets_a_new_revision(earlier, later, yolo_file, tmp_path, capsys):
    out = tmp_path / "models"
    out.mkdir()
    (tmp_path / "link").symlink_to("models")
    first = model_files(export(yolo_file, out, "--name", "a", *earlier))
    before = contents(export(yolo_file, out, "--name", "a_2"))
    capsys.readouterr()

    export(yolo_file, tmp_path / "link", "--name", "a", *later)

    said = capsys.readouterr().err
    assert f"Revision 1 of a is now in {out}/a/revisions/1" in said
    assert "Kept a_2 in" in said
    assert {path.name for path in tmp_path.iterdir()} == {"models", "link"}
    assert model_files(out / "a/revisions/1") == first
    assert [parameters_of(read_configs(out)[name])["revision"] for name in ("a", "a_tensor", "a_2")] == ["2", "2", "1"]
    assert len(read_recipes(out)) == (later == FOR_TENSORRT) == (out / "build_plans.sh").exists()
    assert run("rollback", out, "a") == 0
    assert {str(path) for path, _ in before.items() - contents(out).items()} == {"boxsieve.json"}


def test_a_released_export_keeps_its_files_uncopied_and_its_recipes(yolo_file, tmp_path):
    out = shutil.copytree(RELEASED / "2d2f954/yolo_tensorrt", tmp_path / "models")
    plan = out / "yolo_network" / "1" / "model.plan"
    plan.write_text("built")
    (out / "yolo_nms" / "config.pbtxt").rename(tmp_path / "nms.pbtxt")
    (out / "yolo_nms" / "config.pbtxt").symlink_to(tmp_path / "nms.pbtxt")
    before, inode, recipes = model_files(out), plan.stat().st_ino, read_recipes(out)

    export(yolo_file, out, "--name", "z", "--fuse", *FOR_TENSORRT)

    assert before.items() < model_files(out).items()
    assert plan.stat().st_ino == inode
    assert (out / "yolo_nms" / "config.pbtxt").is_symlink()
    assert read_recipes(out) == [*recipes, *current_revisions(out)["z"].plans()]
    script = subprocess.run([out / "build_plans.sh"], env={"TRTEXEC": "absent"}, capture_output=True, text=True)
    assert "yolo_network/1/model.plan is already built" in script.stdout
    assert "trtexec was not found" in script.stderr


@pytest.mark.parametrize("stored", ["ensemble", "fused", "tensorrt", "tensorrt_sizes"])
def test_a_released_repository_takes_a_revision_and_comes_back_whole(stored, yolo_file, tmp_path):
    out = shutil.copytree(RELEASED / "f86c81d" / stored, tmp_path / "models")

    def described():
        return {name: (x.number, x.manifest.fused, x.models, x.plans()) for name, x in current_revisions(out).items()}

    files, before = model_files(out), described()
    name = next(iter(before))
    assert {model for _, _, models, _ in before.values() for model in models} == {path.parts[0] for path in files}

    export(yolo_file, out, "--name", name, "--keep", 1)
    assert current_revisions(out)[name].number == 2
    assert run("rollback", out, name) == 0

    assert {path: content for path, content in model_files(out).items() if "revisions" not in path.parts} == files
    assert described() == before


def test_triton_serves_the_current_revisions_of_the_folder_as_it_is(yolo_file, tmp_path):
    out = shutil.copytree(RELEASED / "2d2f954/yolo", tmp_path / "models")
    released = model_files(out)
    for flags in (["--fuse", "--keep", 1], ["--keep", 1], ["--name", "fused"], ["--name", "fused", "--fuse"]):
        export(yolo_file, out, *flags)
    assert [(each.name, each.number) for each in all_revisions(out)] == [
        ("fused", 1),
        ("fused", 2),
        ("yolo", 1),
        ("yolo", 3),
    ]
    assert model_files(out / "yolo/revisions/1") == released  # nothing says which of them a user has edited

    # In this mode the launcher shows Triton the folder itself.
    with Server([out], triton_arguments=["--model-control-mode=poll"]) as server, Client(server.grpc_url) as client:
        assert {each.name for each in client.get_model_repository_index().models} == read_configs(out).keys()
        assert "ignore version directory 'revisions'" in server.log()
        for model, number in {"yolo": 3, "yolo_tensor": 3, "fused": 2, "fused_tensor": 2}.items():
            answer = client.ask(model, request_for(model))
            assert answer["revision"].dtype == "int32"
            assert answer["revision"].tolist() == [[number]] * len(answer["num_detections"])


def test_names_outside_ascii_never_share_a_model(yolo_file, tmp_path, capsys):
    out = tmp_path / "models"
    for stem in ("кот", "пёс", "кот"):
        export(shutil.copy(yolo_file, tmp_path / f"{stem}.onnx"), out)

    assert run("export", shutil.copy(yolo_file, tmp_path / "kot.onnx"), "--out", out) == 1

    assert "kot.onnx would become the model kot, as кот.onnx did: give it another --name" in capsys.readouterr().err
    assert {name: each.number for name, each in current_revisions(out).items()} == {"kot": 2, "pes": 1}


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


@pytest.mark.parametrize(
    ("exported_before", "file", "text", "cause"),
    [
        (False, "notes.txt", "", "export did not write it"),
        (False, "boxsieve.json", '{"my": "settings"}', "export did not write it"),
        (True, "yolo_2/config.pbtxt", "", "model yolo_2, which export did not write"),
        (True, "boxsieve.json", '{"format_version": 3}', "has format version 3"),
    ],
)
def test_other_peoples_files_are_never_overwritten(exported_before, file, text, cause, yolo_file, tmp_path, capsys):
    out = export(yolo_file, tmp_path / "models") if exported_before else tmp_path / "models"
    (out / file).parent.mkdir(exist_ok=True)
    (out / file).write_text(text)
    before = contents(tmp_path)

    assert run("export", yolo_file, "--out", out, "--name", "yolo_2") == 1

    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_current_folder_stays_under_the_shell(yolo_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert run("export", yolo_file, "--out", ".") == 0

    assert "yolo" in os.listdir()


def test_a_write_that_fails_names_its_file(yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "models")
    before = contents(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384))"

    result = export_in_a_process(limit, yolo_file, "--out", out)

    assert result.returncode == 1
    assert result.stderr.endswith("/yolo_network/1/model.onnx'\n"), result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("during", ["files._write_graph", "folders.link_or_copy"])
def test_an_interrupted_export_leaves_the_earlier_one_whole(during, number, yolo_file, tmp_path):
    out = export(yolo_file, tmp_path / "models", "--name", "first")
    before = contents(out)
    interrupt = f"""
import signal
from boxsieve.detectors.writers import files
from boxsieve.repository import folders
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
