"""Revisions on disk, with models of a few bytes. `tests/detectors/test_repository.py` has real exports."""

import itertools
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from boxsieve.cli.main import main
from boxsieve.core.errors import BoxsieveError
from boxsieve.repository.changes import roll_back
from boxsieve.repository.revisions import current_revisions, held, read_recipes
from boxsieve.tensorrt.build import write_plan
from boxsieve.tensorrt.recipes import PlanRecipe
from tests.repository.small_revisions import PLAN, ROOT, add, contents, numbers, served


def test_the_last_revisions_are_kept(out, swap):
    assert "Removed revision 1 of a" in add(out)
    assert (served(out), numbers(out)) == (4, [2, 3, 4])

    add(out, keep=1)

    assert (served(out), numbers(out)) == (5, [5])
    assert sorted(os.listdir(out / "a")) == ["1", "config.pbtxt"]
    assert os.listdir(out.parent) == ["models"]


def test_the_revision_that_was_rolled_back_to_outlasts_the_next_export(out):
    roll_back(out, "a", 1)

    add(out)
    assert numbers(out) == [1, 2, 3, 4]

    add(out)
    assert numbers(out) == [3, 4, 5]


def test_rollback_passes_over_the_revisions_that_were_rolled_back(out):
    roll_back(out, "a", 1)
    add(out)

    assert roll_back(out, "a").number == 1


def test_rollback_goes_back_one_at_a_time_or_to_any_and_loses_nothing(out, swap, capsys):
    before = contents(out)

    for number in (2, 1):
        assert main(["rollback", str(out), "a"]) == 0
        assert f"current revision of a is {number}, from v{number}.onnx" in capsys.readouterr().out
        assert (served(out), numbers(out)) == (number, [1, 2, 3])

    for _ in range(2):
        assert main(["rollback", str(out), "a", "--to", "3"]) == 0
        assert contents(out) == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a"], "no revision before the current one, 1: it has 1, 2, 3"),
        (["a", "--to", "9"], "no revision 9: it has 1, 2, 3"),
        (["../a"], "no detector '../a': expected a"),
    ],
)
def test_a_rollback_that_cannot_be_says_what_there_is(out, words, cause, capsys):
    roll_back(out, "a", 1)

    assert main(["rollback", str(out), *words]) == 1

    assert cause in capsys.readouterr().err
    assert served(out) == 1


def test_rollback_takes_no_model_from_another_detector(out):
    add(out)
    add(out, "a_nms")

    with pytest.raises(BoxsieveError, match="model a_nms, which belongs to a_nms"):
        roll_back(out, "a")


def test_no_number_is_used_twice(out):
    roll_back(out, "a", 1)
    add(out, keep=1)
    assert numbers(out) == [4]
    for model in ("a", "a_tensor"):
        shutil.rmtree(out / model)
    assert numbers(out) == []

    add(out)

    assert served(out) == 5


def test_models_lists_each_revision(out, capsys):
    roll_back(out, "a")

    assert main(["models", str(out), "--json"]) == main(["models", str(out)]) == 0

    *lines, _, first, second, _ = capsys.readouterr().out.splitlines()
    listed = [json.loads(line) for line in lines]
    assert [(x["revision"], x["current"], x["source"]) for x in listed] == [
        (number, number == 2, f"v{number}.onnx") for number in (1, 2, 3)
    ]
    assert ("(current)" in first, "(current)" in second) == (False, True)
    assert main(["models", str(out.parent)]) == 1


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("a_nms/config.pbtxt", lambda path: path.write_text("edited")),
        ("a/notes/why.txt", lambda path: (path.parent.mkdir(), path.write_text("edited"))),
        ("a/1/model.plan", lambda path: (path.unlink(), path.write_text("edited"))),
        ("a_tensor/link", lambda path: path.symlink_to(ROOT / "docs")),
    ],
)
def test_a_revision_with_something_of_the_users_stays(file, change, tmp_path):
    out = tmp_path / "models"
    add(out, plans=[PLAN])
    write_plan(out, PLAN, memoryview(b"built"))
    change(out / file)

    said = add(out, keep=1)
    add(out, keep=1)

    assert f"They stay in {out}/a/revisions/1: {file}\n" in f"{said}\n"
    assert numbers(out) == [1, 3]
    roll_back(out, "a")
    assert (out / file).is_symlink() or (out / file).read_text() == "edited"


def test_a_note_beside_an_older_revision_stays(out):
    note = out / "a" / "revisions" / "2" / "why.txt"
    note.write_text("worse at night")

    roll_back(out, "a")
    add(out, keep=1)

    assert note.read_text() == "worse at night"
    assert numbers(out) == [2, 4]


def test_built_plans_do_not_keep_a_revision(tmp_path):
    out = tmp_path / "models"
    add(out, plans=[PLAN])
    write_plan(out, PLAN, memoryview(b"built"))

    add(out, keep=1)

    assert numbers(out) == [2]
    assert not (out / "build_plans.sh").exists()


def test_the_users_models_and_an_edited_script_stay(tmp_path):
    out = tmp_path / "models"
    add(out, plans=[PLAN])
    (out / "mine").mkdir()
    (out / "mine" / "config.pbtxt").write_text("mine")
    (out / "build_plans.sh").write_text("edited")

    add(out, "b")
    assert (out / "build_plans.sh").read_text() == "edited"
    assert f"it is now {out}/build_plans.sh.1" in add(out, plans=[PLAN._replace(copies=())])

    assert (out / "build_plans.sh.1").read_text() == "edited"
    assert (out / "mine" / "config.pbtxt").read_text() == "mine"
    with pytest.raises(BoxsieveError, match="model mine, which export did not write"):
        add(out, "mine")


def test_modes_the_group_and_the_folder_itself_are_kept(out, swap):
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1] if os.getgroups() else os.getegid()
    for path in (out, *out.rglob("*")):
        os.chown(path, -1, group)
        path.chmod(0o2770 if path.is_dir() else 0o660)
    as_mounted = os.open(out, os.O_RDONLY)

    add(out)
    add(out)

    found = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in (out, *out.rglob("*"))}
    assert found == {(True, 0o2770, group), (False, 0o660, group)}
    assert os.path.samestat(os.fstat(as_mounted), out.stat())
    os.close(as_mounted)


def test_what_a_server_holds_is_its_own_and_is_not_pruned(out, tmp_path):
    with held(out, "a", tmp_path / "copy") as revision:
        add(out, keep=1)
        assert "Revision 3 of a stays, since a server is using it" in add(out, keep=1)
        assert numbers(out) == [3, 5]
    add(out, keep=1)

    assert numbers(out) == [6]
    assert {(revision.folder / model / "config.pbtxt").read_text() for model in revision.models} == {"3"}
    assert not (revision.folder / "a" / "revisions").exists()


def test_a_servers_copy_has_linked_files_and_does_not_walk_linked_folders(out, tmp_path):
    (tmp_path / "tuned.pbtxt").write_text("tuned")
    (out / "a/config.pbtxt").unlink()
    (out / "a/config.pbtxt").symlink_to("../../tuned.pbtxt")
    (out / "a/everything").symlink_to("../..")
    (out / "a/2").symlink_to("1")

    with held(out, "a", tmp_path / "deeper" / "copy") as revision:
        copy = revision.folder / "a"

    assert ((copy / "config.pbtxt").read_text(), (copy / "config.pbtxt").is_symlink()) == ("tuned", False)
    assert ((copy / "everything").readlink(), (copy / "2").resolve()) == (tmp_path, copy / "1")


def test_a_copy_without_links_or_empty_folders_has_all_revisions(out, tmp_path):
    copy = tmp_path / "copy"
    for path in filter(Path.is_file, out.rglob("*")):  # as git, zip and object stores keep it
        (copy / path.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy / path.relative_to(out))

    assert contents(copy) == contents(out)
    roll_back(copy, "a", 1)
    add(copy)
    add(copy)
    assert numbers(copy) == [3, 4, 5]


def test_a_deleted_model_leaves_the_recipes(tmp_path):
    out = tmp_path / "models"
    add(out, plans=[PLAN])
    shutil.rmtree(out / "a")

    assert read_recipes(out) == [PlanRecipe("a_tensor/1", {}, 1)]
    add(out)
    assert (served(out), numbers(out)) == (2, [1, 2])


def test_changes_at_once_all_count_and_readers_see_whole_revisions(out, tmp_path):
    seen, is_over = set(), threading.Event()

    def read():
        for index in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            with held(out, "a", tmp_path / str(index)) as x:
                assert {(x.folder / model / "config.pbtxt").read_text() for model in x.manifest.models} == {
                    str(x.number)
                }
                seen.add(x.number)

    with ThreadPoolExecutor(6) as pool:
        reading = pool.submit(read)
        changes = [pool.submit(add, out, keep=99) if x % 3 else pool.submit(roll_back, out, "a", 1) for x in range(12)]
        try:
            for change in changes:
                change.result()
        finally:
            is_over.set()
        reading.result()

    assert numbers(out) == list(range(1, 12))
    assert seen and served(out)


def test_another_name_and_a_rollback_do_not_wait_for_an_export(out):
    add(out, before_commit=lambda: (add(out, "b"), roll_back(out, "a")))

    assert {name: each.number for name, each in current_revisions(out).items()} == {"a": 4, "b": 1}
