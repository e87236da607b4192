"""What `detect` and `eval` read, write and print leaves the user's files and terminal as they were."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.client.stand_in import MODEL, save_painted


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


@pytest.fixture
def data_set(command):
    save_painted("images/a.png")
    Path("labels").mkdir()
    files = {"labels/a.txt": "0 .375 .6667 .25 .3333", "val.txt": "images/a.png", "names.txt": "ant\nbee"}
    for name, text in (files | {"data.yaml": 'names: [ant, "\\e[2J"]\nval: val.txt'}).items():
        Path(name).write_text(text)
    return "eval", "images", "--labels", "data.yaml", "--class-names", "names.txt"


@pytest.mark.parametrize("target", ["images/a.png", "labels/a.txt", "val.txt", "names.txt", "data.yaml"])
def test_saving_results_overwrites_no_input(target, data_set, command):
    Path("link.json").symlink_to(target)
    before = contents()

    for path in (target, "link.json"):
        status, _, err = command(*data_set, "--save", path)
        assert status == 1 and "--save would overwrite" in err

    assert contents() == before


def test_results_are_saved_whole_or_not_at_all(data_set, command):
    Path("results.json").write_text("earlier")
    Path("results.json").chmod(0o600)
    before = contents()

    with room_for(20):
        status, _, err = command(*data_set, "--save", "results.json")

    assert (status, contents()) == (1, before) and err.endswith("'results.json'\n")
    status, out, err = command(*data_set, "--save", "results.json")
    assert json.loads(Path("results.json").read_text())[0]["bbox"] == [20, 30, 20, 20]
    assert (status, Path("results.json").stat().st_mode & 0o777) == (0, 0o600)
    assert "\x1b" not in out + err and r"\x1b[2J" in err


@pytest.mark.parametrize("words", [["detect", "a.png"], ["eval", ".", "--labels", "."]])
def test_two_models_are_refused(words, command, capsys):
    with pytest.raises(SystemExit):
        command(*words, "--model", "other")

    assert "--model takes one value, got other and shapes" in capsys.readouterr().err


def test_a_missing_extra_is_named_and_only_where_it_is_needed(stand_in, tmp_path):
    save_painted(tmp_path / "a.png")
    for name in ("notes.txt", "clip.mp4"):
        (tmp_path / name).write_text("x")
    stand_in.parameters["class_names"] = '["кошка"]'
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["av", "pymupdf_fonts", "noto_cjk_sans_jp_regular", "pycocotools", "pydantic"]))
from boxsieve.cli.main import main
from boxsieve.client.drawing import lettering
for words in "detect a.png a.png --draw .", "detect a.png clip.mp4", "detect notes.txt", "eval . --labels .":
    print(main([*words.split(), "--model", "{MODEL}", "--url", "{stand_in.url}"]), file=sys.stderr)
print(lettering("кошка", 20)[0], file=sys.stderr)
"""
    lines = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    ).stderr.splitlines()

    assert lines[1::2] == ["0", "1", "1", "1"]
    for line, words in zip(
        lines[::2], ["'fonts' extra", "'video' extra", "not a photo", "'evaluation' extra", "koshka"], strict=True
    ):
        assert words in line
    assert len(stand_in.received) == 2
