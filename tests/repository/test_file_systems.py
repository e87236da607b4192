"""Revisions under kills, full disks, and file systems that refuse links or writes."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from boxsieve.repository.changes import new_revision, roll_back
from boxsieve.repository.revisions import held
from tests.repository.small_revisions import ROOT, add, contents, numbers, served

# It stops a change at each of its writes in turn, in a copy of the repository for each. An audit hook sees them all.
STOP_AT_EACH_WRITE = """
import errno, os, shutil, sys
from pathlib import Path
from boxsieve.core.files import replacing
from boxsieve.repository import folders
from boxsieve.repository.changes import roll_back
from tests.repository.small_revisions import add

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
    program = f"import pathlib, sys; from tests.repository.test_file_systems import {check.__name__} as check; "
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
