"""Revisions on disk, with models of a few bytes. `tests/detectors/test_repository.py` has real exports."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from boxsieve.cli.main import main
from boxsieve.core.errors import BoxsieveError
from boxsieve.core.files import replacing
from boxsieve.repository import folders
from boxsieve.repository.changes import new_revision, roll_back
from boxsieve.repository.manifest import Manifest
from boxsieve.repository.revisions import all_revisions, current_revisions, held, read_recipes
from boxsieve.tensorrt.build import write_plan
from boxsieve.tensorrt.recipes import PlanRecipe

ROOT = Path(__file__).parents[2]
PLAN = PlanRecipe("a/1", {}, 1, ("a_tensor/1",))


def add(out, name="a", *, keep=3, plans=(), before_commit=lambda: None):
    """Odd revisions have one model more. Each config holds its revision's number."""
    said = []
    with new_revision(out, name, keep, said.append) as draft:
        for model in (name, f"{name}_tensor", *[f"{name}_nms"] * (draft.number % 2)):
            (draft.folder / model / "1").mkdir(parents=True)
            (draft.folder / model / "1" / ".keep").touch()
            with replacing(draft.folder / model / "config.pbtxt") as config:
                config.write_text(str(draft.number))
        before_commit()
        draft.commit(Manifest(name, draft.number, "cpu", False, source=f"v{draft.number}.onnx", plans=plans))
    return "\n".join(said)


def numbers(out):
    return [each.number for each in all_revisions(out)]


def served(out):
    """Return the one revision that all folders at the top are of, having checked that none of it is missing."""
    (number,) = {int((path / "config.pbtxt").read_text()) for path in out.iterdir() if path.is_dir()}
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"a", "a_tensor", *["a_nms"] * (number % 2)}
    assert current_revisions(out)["a"].number == number
    return number


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def out(tmp_path):
    for _ in range(3):
        add(tmp_path / "models")
    return tmp_path / "models"


@pytest.fixture(params=["exchange", "two renames"])
def swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    return request.param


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


# It stops a change at each of its writes in turn, in a copy of the repository for each. An audit hook sees them all.
STOP_AT_EACH_WRITE = """
import errno, os, shutil, sys
from pathlib import Path
from boxsieve.core.files import replacing
from boxsieve.repository import folders
from tests.repository.test_revisions import add, roll_back

out, change, fault, swap = Path(sys.argv[1]), *sys.argv[2:]
exchange = folders._exchange
folders._exchange = lambda *paths: swap == "exchange" and (sys.audit("swap") or exchange(*paths))

def hook(event, arguments):
    global left
    is_write = event in ("os.rename", "os.mkdir", "os.link") or (event == "open" and arguments[2] & os.O_CREAT)
    if is_write or (fault == "kill" and event in ("swap", "os.rmdir")):
        left -= 1
        if left == -1 and fault == "kill":
            os.kill(os.getpid(), 9)
        if left == -1:
            raise OSError(errno.ENOSPC, "No space left on device", arguments[0])

for left in range(1000):
    copy = shutil.copytree(out, out.with_name(f"run{left}") / "models")
    if not os.fork():
        sys.addaudithook(hook)
        try:
            add(copy) if change == "export" else roll_back(copy, "a")
        except OSError:
            pass
        os._exit(left < 0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.parametrize(
    ("change", "fault", "how"),
    [
        ("export", "kill", "exchange"),
        ("export", "full disk", "exchange"),
        ("rollback", "kill", "exchange"),
        ("rollback", "full disk", "two renames"),
        ("rollback", "kill", "two renames"),
    ],
)
def test_a_change_that_stops_at_any_write_leaves_the_old_or_the_new(change, fault, how, out):
    (out / "a_nms" / "mine.txt").write_text("mine")
    before = contents(out)

    subprocess.run([sys.executable, "-c", STOP_AT_EACH_WRITE, out, change, fault, how], cwd=ROOT, check=True)

    outcomes = []
    for copy in (run / "models" for run in out.parent.glob("run*")):
        if (fault, how) != ("kill", "two renames"):  # between those there is no folder, until the next change
            served(copy)
        with new_revision(copy, "b"):
            pass
        outcomes.append(served(copy))
        assert contents(copy) == before or (outcomes[-1] != 3 and (copy / "a/revisions/3/a_nms/mine.txt").exists())
        assert os.listdir(copy.parent) == ["models"]
    assert len(outcomes) > 20
    assert set(outcomes) == {3, 4 if change == "export" else 2}


def test_only_our_own_leftovers_are_removed(out):
    for name, inner in (
        (".models.export-k3j2", "new"),
        (".models.export-notes", "mine"),
        (".other.export-k3j2", "new"),
    ):
        (out.with_name(name) / inner).mkdir(parents=True)

    add(out)

    assert sorted(os.listdir(out.parent)) == [".models.export-notes", ".other.export-k3j2", "models"]


def test_where_links_are_refused_files_are_copied(out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(Path, "hardlink_to", refuse)

    add(out)

    assert (served(out), numbers(out)) == (4, [2, 3, 4])


def in_own_mounts(check, folder):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", folder]).returncode
    ):
        pytest.skip("this system allows no private mounts")
    program = f"import pathlib, sys; from tests.repository.test_revisions import {check.__name__} as check; "
    program += "check(pathlib.Path(sys.argv[1]))"
    subprocess.run(["unshare", "-rm", sys.executable, "-c", program, folder], cwd=ROOT, check=True)


def follow_a_read_only_mount(folder):
    out, mount = folder / "models", folder / "mount"
    add(out)
    mount.mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", out, mount], check=True)
    with held(mount, "a", folder / "copy"):
        add(out, keep=1)
        add(out, keep=1)
        assert (served(mount), numbers(mount)) == (3, [1, 3])
        roll_back(out, "a")
        assert served(mount) == 1
    assert not os.access(mount, os.W_OK)


def fill_a_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "small", folder], check=True)
    out = folder / "models"
    add(out)
    for pages in itertools.count():
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - pages * 4096))
        try:
            add(out)
            break
        except OSError as error:
            assert (error.errno, Path(error.filename).is_relative_to(folder)) == (errno.ENOSPC, True)
        assert served(out) == 1
        (folder / "filler").unlink()
        assert os.listdir(folder) == ["models"]
    assert pages >= 4  # it failed at each of two configs, the manifest and the marker
    assert served(out) == 2


@pytest.mark.parametrize("check", [follow_a_read_only_mount, fill_a_disk])
def test_on_real_mounts(check, tmp_path):
    in_own_mounts(check, tmp_path)
