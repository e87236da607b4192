"""`boxsieve eval` against a live Triton. The labels are a model's own best detections, so it must score 1."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.detectors.repositories import ROOT, export, run
from tests.detectors.samples import photo
from tests.detectors.test_results import with_points, with_prototypes
from tests.detectors.tiny_detectors import TinyHead, save, yolo_columns
from tests.evaluation.data_sets import by_pycocotools, evaluate, figures_of, write_files, yolo_files
from tests.test_manual import blocks

NAMES = ["Käfer", "honey bee", "cow"]
IDS = [5, 0, 9]
PAGE = ROOT / "docs" / "evaluation.md"
EXIF_ORIENTATION, TURN_RIGHT = 274, 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    heads = {
        "segment": (TinyHead(with_prototypes, extras=2), ["output0", "protos"], {}),
        "pose": (TinyHead(with_points, extras=1), ["output0"], {"kpt_shape": [2, 3]}),
        "obb": (TinyHead(yolo_columns, extras=1), ["output0"], {}),
    }
    for task, (head, outputs, metadata) in heads.items():
        file = save(head, folder / f"{task}.onnx", outputs, metadata={"names": NAMES, "task": task, **metadata})
        export(file, folder / "models", "--fuse", "--score-threshold", 0.9999, "--max-detections", 20)
    with Server([folder / "models"], models=list(heads)) as server:
        yield server


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """The second is stored on its side."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURN_RIGHT
    photo("coffee", 384, 200).save("photos/1.jpg")
    photo("astronaut", 240, 360).save("photos/2.jpg", exif=exif)
    return sorted(Path("photos").iterdir())


def own_labels(server, model, photos):
    with Client(server.grpc_url) as client:
        answers = list(client.detect_many(model, photos, score_threshold=0.001))
    least = sorted(np.concatenate([each.scores for each in answers]))[-30]
    images, annotations = [], []
    for id, (path, found) in enumerate(zip(photos, answers, strict=True), 1):
        images.append({"id": id, "file_name": path.name, "width": found.width, "height": found.height})
        for each in found[found.scores >= least].as_json()["detections"]:
            x, y, u, v = each["box"]
            annotations.append(
                {"id": len(annotations) + 1, "image_id": id, "category_id": IDS[each["class_id"]], "iscrowd": 0}
                | {"bbox": [x, y, u - x, v - y], "area": (u - x) * (v - y)}
                | {"segmentation": each.get("mask") or [np.ravel(each.get("corners", [])).tolist()]}
                | {"keypoints": [n for x, y, _ in each.get("keypoints", []) for n in (x, y, 2)], "num_keypoints": 2}
            )
    categories = [{"id": id, "name": name.upper().replace(" ", "_")} for id, name in zip(IDS, NAMES, strict=True)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    Path("instances.json").write_text(json.dumps(document))
    return document


@pytest.mark.parametrize(
    ("model", "shape", "overlap"), [("segment", "masks", "segm"), ("pose", "keypoints", "keypoints")]
)
def test_masks_and_keypoints_are_scored_and_saved(model, shape, overlap, server, photos):
    own_labels(server, model, photos)

    flags = "--model", model, "--save", "out/results.json", "--keypoint-sigmas", "0.05,0.1"
    report = evaluate(server, "photos", "instances.json", *flags)

    expected = by_pycocotools("instances.json", "out/results.json", overlap, kpt_oks_sigmas=np.array([0.05, 0.1]))
    assert (report["AP"], report[shape]["AP"]) == pytest.approx((1, 1))
    assert figures_of(report[shape]) == pytest.approx(expected)
    assert "reached the limit of 20 detections" in report["notes"][0]


@pytest.mark.parametrize(
    ("model", "shape", "form"), [("obb", "corners", "polygons"), ("pose", "keypoints", "keypoints")]
)
def test_yolos_labels_are_fractions_of_the_upright_photo(model, shape, form, server, photos):
    files, names = yolo_files(own_labels(server, model, photos), form)
    write_files(Path("photos"), files | {"data.yaml": f"names: {names}\n" + "kpt_shape: [2, 3]" * (model == "pose")})

    report = evaluate(server, "photos", "photos/data.yaml", "--model", model)

    assert (report["photos"], report[shape]["AP"]) == pytest.approx((2, 1))


def test_flags_reach_the_requests(server, photos):
    own_labels(server, "pose", photos)

    few, none, tiled = (
        evaluate(server, "photos", "instances.json", "--model", "pose", "--save", f"{number}.json", *flags)
        for number, flags in enumerate([["--max-detections", 3], ["--score-threshold", 1], ["--tile", 192]])
    )

    assert "limit of 3 detections" in few["notes"][0]
    assert 0 == none["AP"] < few["AP"] < 1
    assert tiled["AP"] < 1  # the tiles find what the labels lack


@pytest.mark.parametrize(("model", "shape"), [("segment", "masks"), ("pose", "keypoints"), ("obb", "corners")])
def test_tiles_in_which_nothing_is_found_score_0(model, shape, server, photos):
    own_labels(server, model, photos)

    report = evaluate(server, "photos", "instances.json", "--model", model, "--tile", 192, "--score-threshold", 1)

    assert report["AP"] == report[shape]["AP"] == 0


def test_what_cannot_be_scored_is_named_and_fails_the_run(server, photos, capsys):
    document = own_labels(server, "pose", photos)
    document["images"][1] |= {"width": 240, "height": 360}
    document["images"] += [{"id": 3, "file_name": "broken.jpg"}, {"id": 4, "file_name": "gone.jpg"}]
    document["categories"].append({"id": 6, "name": "zebra"})
    write_files(Path(), {"instances.json": json.dumps(document), "photos/broken.jpg": "text", "photos/new.png": ""})
    capsys.readouterr()

    report = evaluate(server, "photos", "instances.json", "--model", "pose", status=1)

    assert (report["photos"], report["AP"]) == pytest.approx((1, 1))
    assert [each["image"] for each in report["failed_photos"]] == ["photos/2.jpg", "photos/broken.jpg"]
    assert (report["missing_photos"], report["unlabelled_photos"]) == (["gone.jpg"], ["photos/new.png"])
    assert report["unmatched_classes"] == {"labels": ["zebra"], "model": []}
    errors = capsys.readouterr().err
    assert all(word in errors for word in ("EXIF rotation", "broken.jpg: not a photo", "gone.jpg", "new.png", "zebra"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--save", "instances.json"], "would overwrite the labels"),
        (["--save", "photos"], "Is a directory"),
        (["--class-names", "names.txt"], "share no class"),
        (["--class-names", "names.txt", "--num-classes", 4], "lists 3 names"),
        (["--keypoint-sigmas", "0.1"], "each of the labels' 2 keypoints, got 1"),
        (["--url", "http://localhost", "--save", "new.json"], "expected the host and port"),
    ],
)
def test_a_wrong_flag_is_refused_and_changes_no_file(flags, cause, server, photos, capsys):
    own_labels(server, "pose", photos)
    write_files(Path(), {"names.txt": "x\ny\nz"})
    before = {path: path.read_bytes() for path in Path().glob("*.*")}

    assert run("eval", "photos", "--labels", "instances.json", "--model", "pose", "--url", server.grpc_url, *flags) == 1

    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_the_table_prints_in_any_locale_and_loads_no_framework(server, photos):
    own_labels(server, "pose", photos)
    program = "import sys; from boxsieve.cli.main import main; main(); print(*sys.modules)"
    words = ["eval", "photos", "--labels", "instances.json", "--model", "pose", "--url", server.grpc_url]

    printed = subprocess.check_output(
        [sys.executable, "-c", program, *words], env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True
    )

    *table, modules = printed.splitlines()
    assert (table[0], table[2].split()[0]) == ("Boxes in 2 photos", "K\\xc4FER")
    assert "Keypoints in 2 photos" in table
    assert not set(modules.split()) & {"numba", "onnx", "onnxruntime", "torch", "cv2"}


def test_the_manuals_first_commands_run_and_json_has_the_keys_shown(server, photos):
    files, names = yolo_files(own_labels(server, "pose", photos))
    write_files(Path("dataset/labels/val"), files)
    write_files(Path("dataset"), {"data.yaml": f"names: {names}", "images/.keep": ""})
    Path("dataset/images/val").symlink_to(Path("photos").resolve())

    for line in blocks(PAGE, "sh")[0].splitlines():
        assert run(*shlex.split(line.replace("yolo11n", "pose"), comments=True)[1:], "--url", server.grpc_url) == 0

    report = evaluate(server, "photos", "instances.json", "--model", "pose")
    assert all(f"`{key}`" in PAGE.read_text("utf-8") for key in report)
