"""`boxsieve detect` on clips and on photos that are hard to draw, against a live server."""

import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest
from PIL import Image

from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.detectors.clips import packet_places, pictures, write_clip
from tests.detectors.repositories import export, run
from tests.detectors.samples import photo
from tests.detectors.test_clips import distance, played, read
from tests.detectors.test_photo_formats import phones_portrait


@pytest.fixture(scope="module")
def server(yolo_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    (folder / "names.txt").write_text("\n".join(["蟻", "пчёлы", "vache à lait"]), encoding="utf-8")
    flags = "--fuse", "--class-names", folder / "names.txt", "--max-detections", 5
    with Server([export(yolo_file, folder / "models", *flags)], models=["yolo"]) as server:
        yield server


@pytest.fixture
def detect(server, capsys):
    def detect(*words):
        capsys.readouterr()
        status = run("detect", *words, "--model", "yolo", "--url", server.grpc_url)
        out, err = capsys.readouterr()
        return status, [json.loads(line) if "--json" in words else line for line in out.splitlines()], err

    return detect


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "walk.mp4", pictures(30, 192, 128), sound=True)


@pytest.mark.parametrize("tile", [None, 100])
def test_each_frame_has_its_own_line_in_order_and_is_drawn(tile, detect, server, clip, tmp_path):
    flags = ["--tile", tile] if tile else []

    status, lines, err = detect(clip, "--json", "--concurrency", 8, "--draw", tmp_path / "out", *flags)

    assert (status, err) == (0, "")
    frames, drawn = [each.picture for each in read(clip)[0]], played(tmp_path / "out" / "walk_boxes.mp4")
    with Client(server.grpc_url) as client:
        singly = [client.detect("yolo", each, tile=tile) for each in frames]
    assert len({each.boxes.tobytes() for each in singly}) == len(lines) == len(drawn) == 30
    for number, (line, found, frame, shown) in enumerate(zip(lines, singly, frames, drawn, strict=True)):
        assert list(line) == ["image", "frame", "time", "width", "height", "revision", "detections"]
        assert list(line.values())[:5] == [str(clip), number, number / 25, 192, 128]
        np.testing.assert_allclose([each["box"] for each in line["detections"]], found.boxes, atol=1e-2)
        assert distance(shown, found.draw(frame)) < distance(shown, frame)


def test_a_damaged_clip_gives_its_sound_frames_and_fails(detect, clip, tmp_path):
    _, whole, _ = detect(clip, "--json")
    clip.write_bytes(clip.read_bytes()[: packet_places(clip)[24][0] + 50])  # in a key frame

    status, (*lines, last), err = detect(clip, "--json", "--draw", tmp_path)

    assert status == 1
    assert [each["frame"] for each in lines] == list(range(24))
    assert lines[23]["detections"][0]["box"] == pytest.approx(whole[23]["detections"][0]["box"], abs=1e-2)
    assert last == {"image": str(clip), "error": last["error"]}
    assert err == f"boxsieve: {last['error']}\n"
    assert "damaged at frame 24" in err
    assert len(played(tmp_path / "walk_boxes.mp4")) == 24


def test_clips_and_photos_mix_and_no_drawing_overwrites_another_file(detect, tmp_path):
    names = "a.heic", "a.mp4", "a", "empty.mov", "notes.txt", "a_boxes.mp4", "a.png"
    heic, first, unnamed, empty, notes, earlier, png = paths = [tmp_path / each for each in names]
    heic.write_bytes(phones_portrait())
    for each in (first, unnamed, earlier):
        write_clip(each, pictures(2), "matroska")
    empty.touch(), notes.write_text("hello"), photo("coffee", 60, 40).save(png)

    status, lines, err = detect(*paths, "--json", "--draw", tmp_path)

    assert status == 1
    assert [each["image"] for each in lines] == [
        str(each) for each in paths for _ in range(2 if each in (first, unnamed, earlier) else 1)
    ]
    assert [each.get("frame") for each in lines] == [None, 0, 1, 0, 1, None, None, 0, 1, None]
    assert (lines[0]["width"], lines[0]["height"]) == (128, 96)
    assert "the clip cannot be read" in lines[5]["error"]
    assert "not a photo" in lines[6]["error"]
    assert "2 of 7 files failed" in err
    drawings = {"a_boxes.jpg", "a_boxes_2.jpg", "a_boxes_2.mp4", "a_boxes_3.mp4", "a_boxes_boxes.mp4"}
    assert {each.name for each in tmp_path.iterdir()} == {*names, *drawings}


def test_a_folders_clips_are_skipped_aloud(detect, clip, tmp_path):
    photo("coffee", 60, 40).save(tmp_path / "walk.png")

    status, lines, err = detect(tmp_path, "--json")

    assert (status, [each["image"] for each in lines]) == (0, [str(tmp_path / "walk.png")])
    assert err == f"Skipped what is not a photo: {clip}\n"


def command(server, *words):
    return ["detect", *map(str, words), "--model", "yolo", "--url", server.grpc_url]


def test_a_terminal_shows_progress_in_frames(server, clip, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    words = [
        sys.executable,
        "-c",
        "import boxsieve.cli.main as m; m.main()",
        *command(server, clip, "--draw", tmp_path),
    ]

    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that its last writer left
            while True:
                shown += os.read(screen, 4096)
        os.close(screen)
        out = process.stdout.read()

    assert b"walk.mp4: " in shown
    assert b"/30 " in shown
    assert f"{clip}, frame 29 (192 x 128): 5 objects" in out
    assert out.endswith(f"  drawn in {tmp_path / 'walk_boxes.mp4'}\n")


def test_memory_does_not_grow_with_a_clips_length(server, tmp_path):
    script = "import boxsieve.cli.main as m; assert m.main() == 0; print(open('/proc/self/status').read())"
    peaks = []
    for repeats in (2, 8):  # the further 180 frames have 93 MB of pixels
        clip = write_clip(tmp_path / "clip.mp4", pictures(30, 480, 270) * repeats, preset="ultrafast")
        words = [sys.executable, "-c", script, *command(server, clip, "--concurrency", 4, "--draw", tmp_path)]
        out = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        peaks.append(int(out.split("VmHWM:")[1].split()[0]) << 10)

    assert peaks[1] - peaks[0] < 30e6


@pytest.mark.parametrize("size", [(70_000, 60), (60, 70_000)])
def test_a_strip_too_long_for_jpeg_is_drawn_as_png(size, detect, tmp_path):
    photo("coffee", *size).save(tmp_path / "strip.bmp")

    status, lines, err = detect(tmp_path / "strip.bmp", "--draw", tmp_path, "--score-threshold", 0)

    assert (status, err) == (0, "")
    assert lines[-1] == f"  drawn in {tmp_path / 'strip_boxes.png'}"
    with Image.open(tmp_path / "strip_boxes.png") as picture:
        assert picture.size == size
        assert 0 < (np.asarray(picture) != np.asarray(photo("coffee", *size))).any(2).mean() < 0.5
