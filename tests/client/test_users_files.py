"""What `detect` and `eval` read, write and print leaves the user's files and terminal as they were."""

import contextlib
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from boxsieve.client import drawing
from tests.client.stand_in import save_painted


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextlib.contextmanager
def room_for(size):
    """A longer write fails halfway, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("inputs", [["."], ["a.png", "a_boxes.jpg"]], ids=["folder", "pattern"])
def test_a_second_run_replaces_its_picture_and_does_not_draw_on_it(inputs, command):
    save_painted("a.png")
    command("detect", "a.png", "--draw", ".")
    first = contents()
    save_painted("a.png", class_id=1)

    status, _, err = command("detect", *inputs, "--draw", ".")

    assert (status, err) == (0, "Skipped what --draw wrote: a_boxes.jpg\n")
    assert contents().keys() == first.keys() == {"a.png", "a_boxes.jpg"}
    assert contents()["a_boxes.jpg"] != first["a_boxes.jpg"]


def edit(path):
    with Image.open(path) as picture:
        picture.load()
        picture.save(path)


@pytest.mark.parametrize(
    "make_it_the_users",
    [
        lambda path: path.write_text("notes"),
        lambda path: path.write_text(""),
        edit,
        lambda path: os.link(path, "kept.jpg"),
        lambda path: path.symlink_to(path.rename("kept.jpg").absolute()),
        lambda path: path.unlink() or path.symlink_to("../nowhere.jpg"),
    ],
    ids=["other", "empty", "edited", "hard link", "link", "broken link"],
)
def test_a_file_of_the_users_is_not_written_over(make_it_the_users, command):
    save_painted("a.png")
    command("detect", "a.png", "--draw", "out")
    make_it_the_users(Path("out/a_boxes.jpg"))
    save_painted("a.png", class_id=1)
    before = contents()

    for _ in range(2):
        assert command("detect", "a.png", "--draw", "out")[1].endswith("drawn in out/a_boxes_2.jpg\n")

    after = contents()
    assert after.pop("out/a_boxes_2.jpg") and after == before


def test_photos_of_one_name_keep_their_own_pictures_over_runs_and_a_move(command):
    for class_id, folder in enumerate("abc"):
        save_painted(f"set/{folder}/1.png", class_id)
    for folder in "cb":
        command("detect", f"set/{folder}", "--draw", "set/out")
    shutil.move("set", "moved")
    before = contents()

    _, out, _ = command("detect", "moved", "--draw", "moved/out")

    assert [line.rpartition("/")[2] for line in out.splitlines()[2::3]] == [f"1_boxes{x}.jpg" for x in ("_3", "_2", "")]
    assert before.items() < contents().items()


def test_a_full_disk_is_named_with_its_file_and_leaves_the_earlier_picture(command):
    for name in ("a.png", "b.png"):
        save_painted(name)
    command("detect", "a.png", "--draw", "out")
    before = contents()

    with room_for(100):
        status, _, err = command("detect", "a.png", "b.png", "--draw", "out")

    assert (status, contents()) == (1, before)
    assert "'out/a_boxes.jpg'" in err and "'out/b_boxes.jpg'" in err


def test_linked_folders_are_followed_but_not_in_circles(command):
    save_painted("elsewhere/a.png")
    save_painted("photos/b.png")
    for name, target in {"linked": "../elsewhere", "again": ".", "up": "..", "gone.jpg": "nowhere"}.items():
        Path("photos", name).symlink_to(target)
    Path("elsewhere/back").symlink_to("../photos")
    os.mkfifo("photos/pipe.jpg")

    status, out, err = command("detect", "photos", "--json")

    images = [json.loads(line)["image"] for line in out.splitlines()]
    assert images == ["photos/b.png", "photos/gone.jpg", "photos/linked/a.png"]
    assert status == 1 and "gone.jpg" in err


def test_controls_in_names_and_labels_are_spelt_out(command, stand_in):
    stand_in.parameters["class_names"] = json.dumps(["a\x1b[2J\x9b\nb\u202e"])
    save_painted("photos/\x1b]0;title\x07.png")
    for name in ("\rbroken.png", "\x08notes.txt"):
        Path("photos", name).write_text("x")

    _, out, err = command("detect", "photos", "--draw", "out")

    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert r"a\x1b[2J\x9b\nb\u202e  0.50" in out and r"\x1b]0;title\x07_boxes.jpg" in out
    assert r"\rbroken.png" in err and r"\x08notes.txt" in err


@pytest.mark.parametrize("words", [["detect", "a.png"], ["eval", ".", "--labels", "."]])
def test_two_models_are_refused(words, command, capsys):
    with pytest.raises(SystemExit):
        command(*words, "--model", "other")

    assert "--model takes one value, got other and shapes" in capsys.readouterr().err


def test_a_missing_extra_is_named_before_any_work_and_only_where_it_is_needed(command, stand_in, monkeypatch):
    for module in ("av", "pymupdf_fonts", "noto_cjk_sans_jp_regular", "anyascii"):
        monkeypatch.setitem(sys.modules, module, None)
    drawing._font.cache_clear()
    drawing._has.cache_clear()
    save_painted("a.png")
    for name in ("notes.txt", "clip.mp4"):
        Path(name).write_text("x")
    stand_in.parameters["class_names"] = '["ant", "кошка"]'

    assert "'fonts' extra" in command("detect", "a.png", "--draw", "out")[2]
    assert "'video' extra" in command("detect", "a.png", "clip.mp4")[2]
    assert not stand_in.received
    assert "not a photo" in command("detect", "notes.txt")[2]
    assert command("detect", "a.png")[0] == 0
