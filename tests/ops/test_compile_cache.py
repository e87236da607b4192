"""Where compiled code is kept, and which files are trusted. The code here is any bytes."""

import errno
import logging
import os
from pathlib import Path

import pytest

from boxsieve.core import compile_cache
from boxsieve.core.compile_cache import cached

CODE = bytes(range(40))


@pytest.fixture
def builds(cache_folders):
    return []


@pytest.fixture
def load(builds):
    return lambda key=0: cached("tiny", key, lambda: builds.append(key) or CODE)


def block(folder):
    """Modes do not bind root, but nobody can make a folder where a file is."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.touch()


def files(folder):
    return sorted(folder.glob("*.compiled"))


def test_any_cut_or_flipped_bit_leads_to_one_more_compile(cache_folders, load, builds):
    load()
    (file,) = files(cache_folders.package)
    sound = file.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in range(len(sound))]

    for damaged in [*flipped, *(sound[:size] for size in range(len(sound))), sound + b"\0", bytes(len(sound))]:
        file.write_bytes(damaged)
        builds.clear()
        assert (load(), load(), builds, file.read_bytes()) == (CODE, CODE, [0], sound)


def test_a_file_under_another_keys_name_is_not_used(cache_folders, load, builds):
    load(0), load(1)
    first, second = files(cache_folders.package)
    swapped = second.read_bytes(), first.read_bytes()
    first.write_bytes(swapped[0]), second.write_bytes(swapped[1])

    load(0), load(1)
    assert builds == [0, 1, 0, 1]


@pytest.mark.parametrize("blocked", range(3))
def test_the_first_folder_that_can_be_written_is_used(cache_folders, load, builds, blocked, caplog):
    folders = list(vars(cache_folders).values())
    for folder in folders[:blocked]:
        block(folder)

    assert (load(), load(), builds, caplog.text) == (CODE, CODE, [0], "")
    assert [len(files(folder)) for folder in folders] == [index == blocked for index in range(3)]


@pytest.mark.parametrize(("setting", "below"), [("BOXSIEVE_CACHE_DIR", ""), ("NUMBA_CACHE_DIR", "boxsieve")])
def test_a_setting_comes_first_and_may_name_another_users_folder(load, builds, monkeypatch, tmp_path, setting, below):
    monkeypatch.setenv(setting, str(tmp_path / "chosen"))
    load()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    load()

    assert (len(files(tmp_path / "chosen" / below)), builds) == (1, [0])


def test_what_an_images_builder_compiled_is_read_by_its_users(cache_folders, load, builds, monkeypatch):
    load()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    monkeypatch.setattr(compile_cache, "_writable_folders", lambda: iter(()))

    assert (load(), builds) == (CODE, [0])
    assert files(cache_folders.package)[0].stat().st_mode & 0o777 == 0o644


def test_a_full_disk_leaves_no_file_and_the_next_folder_is_used(cache_folders, load, builds, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        if not path.is_relative_to(cache_folders.package):
            return write(path, data)
        write(path, data[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)

    assert (load(), load(), builds, len(files(cache_folders.home))) == (CODE, CODE, [0], 1)
    assert [path.name for path in cache_folders.package.iterdir()] == ["tiny.lock"]


def test_without_any_folder_it_says_so_once_and_compiles_once(cache_folders, load, builds, caplog):
    for folder in vars(cache_folders).values():
        block(folder)
    compile_cache._warn_once.cache_clear()

    assert ([load(0), load(1), load(0)], builds) == ([CODE] * 3, [0, 1])
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "Set BOXSIEVE_CACHE_DIR" in record.message


def test_a_user_without_a_home_writes_nothing_to_the_working_folder(cache_folders, load, monkeypatch, tmp_path):
    block(cache_folders.package)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as it does for an id that names no user
    monkeypatch.chdir(tmp_path)
    load()

    assert list(tmp_path.rglob("*.compiled")) == files(cache_folders.temporary) != []


@pytest.mark.parametrize("fault", ["another's", "open to all", "open to the group", "its file is open to all"])
@pytest.mark.parametrize("kind", ["home", "temporary"])
def test_code_that_another_user_could_have_written_is_not_run(cache_folders, load, monkeypatch, kind, fault):
    folder, user = getattr(cache_folders, kind), os.geteuid()
    block(cache_folders.package)
    block(cache_folders.temporary if kind == "home" else cache_folders.home)
    cached("tiny", 0, lambda: b"planted")
    assert (load(), folder.stat().st_mode & 0o777) == (b"planted", 0o700)

    if fault == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        if kind == "temporary":
            folder = folder.rename(folder.with_name(f"boxsieve-cache-{user + 1}"))
    elif fault == "its file is open to all":
        files(folder)[0].chmod(0o666)
    else:
        folder.chmod(0o777 if fault == "open to all" else 0o770)

    assert load() == CODE
    assert files(folder)[0].read_bytes().endswith(CODE if fault == "its file is open to all" else b"planted")


def test_only_the_newest_files_are_kept(cache_folders, load, builds, monkeypatch):
    monkeypatch.setattr(compile_cache, "_KEPT_FILES", 2)
    for key in (0, 1, 2, 1, 2, 0):
        load(key)
        for file in files(cache_folders.package):
            os.utime(file, (0, file.stat().st_mtime - 10))

    assert (builds, len(files(cache_folders.package))) == ([0, 1, 2, 0], 2)
