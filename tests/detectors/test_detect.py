"""The client, against a live server."""

import json
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxsieve.client.detections import Detection
from boxsieve.client.drawing import draw_detections
from boxsieve.launcher.server import Server
from tests.detectors.repositories import export, run
from tests.detectors.samples import encode, photo

PHOTO = photo("coffee", 150, 100)


@pytest.fixture(scope="module")
def server(yolo_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detect")
    with Server([export(yolo_file, folder / "models").rename(folder / "moved elsewhere")]) as server:
        yield server


@pytest.fixture
def detect(server, capsys):
    def detect(*words, model="yolo", url=server.grpc_url):
        capsys.readouterr()
        status = run("detect", *words, "--model", model, "--url", url)
        out, err = capsys.readouterr()
        return status, [json.loads(line) if "--json" in words else line for line in out.splitlines()], err

    return detect


@pytest.fixture
def photo_file(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_json_has_the_documented_form(detect, photo_file):
    status, (line,), err = detect(photo_file, "--json")

    assert (status, err) == (0, "")
    assert line == {
        "image": str(photo_file),
        "width": 150,
        "height": 100,
        "revision": 1,
        "detections": line["detections"],
    }
    assert line["detections"]
    for each in line["detections"]:
        assert list(each) == ["label", "class_id", "score", "box"]
        assert each["label"] == ["ant", "bee", "cow"][each["class_id"]]
        assert 0 <= each["box"][0] <= each["box"][2] <= 150


def test_a_photo_gives_the_same_detections_in_any_format_under_any_name(detect, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = {
        "a.png": encode(PHOTO),
        "b.jpg": encode(PHOTO, "BMP"),
        "c": encode(PHOTO, "WEBP", lossless=True),
        'd "é" {0}.TIF': encode(PHOTO.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif),
        os.fsdecode(b"e\xff.png"): encode(PHOTO.transpose(Image.Transpose.ROTATE_90), exif=exif),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    status, lines, _ = detect(tmp_path, "--json")

    assert status == 0
    assert [line.pop("image") for line in lines] == [str(tmp_path / name) for name in files]
    assert all(line == lines[0] for line in lines)
    assert detect(tmp_path)[0] == 0


def test_bad_files_fail_alone_and_are_named(detect, tmp_path):
    (tmp_path / "below").mkdir()
    files = {"a.jpg": encode(PHOTO, "JPEG")[:2000], "below/b.png": encode(PHOTO), "c.jpg": b"notes", ".hidden": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    status, lines, err = detect(tmp_path, tmp_path / "missing.jpg", "--json")

    assert status == 1
    truncated, good, text, missing = lines
    assert good["detections"]
    for line, cause in ((truncated, "truncated"), (text, "not a photo"), (missing, "No such file")):
        assert list(line) == ["image", "error"]
        assert cause in line["error"]
        assert line["image"] in line["error"]
        assert line["error"] in err
    assert "3 of 4 files failed" in err


def test_a_folders_other_files_are_skipped_but_fail_when_asked_for(detect, tmp_path):
    for name, content in {"README.md": b"# Photos", "a.txt": b"0 0.5 0.5 1 1", "b.txt": encode(PHOTO)}.items():
        (tmp_path / name).write_bytes(content)

    status, lines, err = detect(tmp_path, "--json")

    assert (status, [line["image"] for line in lines]) == (0, [str(tmp_path / "b.txt")])
    assert err == f"Skipped what is not a photo: {tmp_path / 'README.md'} and 1 more\n"
    status, (line,), _ = detect(tmp_path / "a.txt", "--json")
    assert status == 1
    assert "not a photo" in line["error"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("frame", encode(PHOTO)[:2000], "truncated"), ("a.WEBP", b"", "not a photo"), ("a.txt", b"", "holds no photos")],
    ids=["photo by content", "photo by name", "no photo"],
)
def test_a_folder_without_a_readable_photo_fails(name, content, cause, detect, tmp_path):
    (tmp_path / name).write_bytes(content)

    status, _, err = detect(tmp_path)

    assert status == 1
    assert cause in err


def test_an_empty_folder_fails_alone(detect, photo_file, tmp_path):
    (tmp_path / "empty").mkdir()

    status, (empty, good), _ = detect(tmp_path / "empty", photo_file, "--json")

    assert status == 1
    assert "holds no photos" in empty["error"]
    assert good["detections"]


def test_a_photo_may_come_through_a_pipe(detect, photo_file, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[photo_file.read_bytes()], daemon=True).start()

    status, (piped, saved), _ = detect(tmp_path / "pipe", photo_file, "--json")

    assert (status, piped["detections"]) == (0, saved["detections"])


def test_only_the_server_limits_a_photos_pixels(detect, photo_file, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)

    assert detect(photo_file)[0] == 0


def test_photos_with_the_longest_names_get_their_own_pictures(detect, tmp_path):
    for last in "ab":
        PHOTO.save(tmp_path / f"x{'é' * 124}{last}.png")

    assert detect(tmp_path, "--draw", tmp_path / "pictures")[0] == 0
    assert len(list((tmp_path / "pictures").iterdir())) == 2


def test_many_photos_keep_their_order_and_their_own_answers(detect, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(80)]
    for index, path in enumerate(paths):
        PHOTO.resize((60 + index % 5 * 30, 100)).save(path)

    status, lines, _ = detect(*paths, "--json")

    assert status == 0
    assert [line.pop("image") for line in lines] == list(map(str, paths))
    assert (
        lines
        == [{key: line[key] for key in lines[0]} for line in detect(*paths[:5], "--json", "--concurrency", 1)[1]] * 16
    )
    assert len({str(line["detections"]) for line in lines}) == 5


def test_flags_set_a_requests_thresholds(detect, photo_file):
    def scores(*flags):
        return [each["score"] for each in detect(photo_file, "--json", *flags)[1][0]["detections"]]

    every = scores()

    assert len(every) > 6
    assert scores("--max-detections", 3) == every[:3]
    assert scores("--score-threshold", (every[4] + every[5]) / 2) == every[:5]
    assert len(scores("--iou-threshold", 0.05)) < len(every)
    assert detect(photo_file, "--score-threshold", 1)[1] == [f"{photo_file} (150 x 100): 0 objects"]


def test_pictures_overwrite_neither_photos_nor_each_other(detect, tmp_path):
    for name in ("x.png", "x.bmp", "x_boxes.jpg"):
        PHOTO.save(tmp_path / name)
    photos = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert detect(tmp_path, "--draw", tmp_path)[0] == 0

    pictures = set(tmp_path.iterdir()) - set(photos)
    assert {path.name for path in pictures} == {"x_boxes_2.jpg", "x_boxes_3.jpg", "x_boxes_boxes.jpg"}
    assert all(path.read_bytes() == content for path, content in photos.items())


@pytest.mark.parametrize("box", [[100, 80, 300, 200], [300, 200, 100, 80]])
def test_a_box_is_drawn_where_it_is_with_its_label_above(box):
    picture = Image.new("RGB", (400, 300))

    draw_detections(picture, [Detection("two\nlines", 1, 0.9, box)])

    left, top, right, bottom = picture.getbbox()
    assert (left, right, bottom) == (100, 301, 201)
    assert 55 < top < 70
    assert not np.asarray(picture)[90:190, 110:290].any()


@pytest.mark.parametrize("model", ["unknown", "yolo_tensor"])
def test_a_wrong_model_gets_the_list_of_right_ones(detect, photo_file, model):
    status, lines, err = detect(photo_file, model=model)

    assert (status, lines) == (1, [])
    assert err.endswith(f"has no model '{model}' that detects in photos: it has yolo\n")


def test_a_wrong_address_is_explained(detect, server, photo_file):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (f"127.0.0.1:{closed.getsockname()[1]}", server.http_url, f"http://{server.http_url}"):
            status, _, err = detect(photo_file, url=url)

            assert status == 1
            assert "gRPC service" in err


def test_the_client_extra_is_enough(server, photo_file):
    absent = ["torch", "onnx", "onnxruntime", "pytriton", "skimage"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from boxsieve.cli.main import main; sys.exit(main())"
    )
    words = ["detect", photo_file, "--model", "yolo", "--url", server.grpc_url]

    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "  ant  " in result.stdout or "  bee  " in result.stdout
