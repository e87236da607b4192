"""Locking a folder, and changing it in one step, however the process ends."""

import contextlib
import ctypes
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from boxsieve.core.files import link_or_copy
from boxsieve.core.undisturbed import undisturbed

Move = tuple[Path, Path]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WHOLE = "old"  # in a scratch folder: the repository, between two renames
_STAND_IN = "stand-in"
DRAFT, PREVIOUS, PARTS = "new", "previous", "parts"  # what else a scratch folder may hold


@contextlib.contextmanager
def locked(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """A lock on a folder leaves no file, works on a read-only mount, and ends with its process."""
    while True:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, how)
            if os.path.samestat(os.fstat(descriptor), os.stat(folder)):  # or it was swapped during the wait
                yield
                return
        finally:
            os.close(descriptor)


def is_locked(folder: Path) -> bool:
    try:
        with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except (BlockingIOError, PermissionError):  # another user's may be in use
        return True


@contextlib.contextmanager
def scratch_beside(folder: Path, turn: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield an empty folder, in which files get the group that they would in `folder`.

    Those who give the same `turn` get theirs one after another. Scratch folders that a kill left are removed.
    """
    prefix = f".{folder.name}.export-"
    with contextlib.ExitStack() as cleanup:
        while True:
            with locked(folder.parent):
                found = [each for each in folder.parent.glob(f"{glob.escape(prefix)}*") if _is_scratch(each)]
                in_use = [each for each in found if is_locked(each)]
                for each in {*found} - {*in_use}:
                    _remove_scratch(each, folder)
                other = next((each for each in in_use if each.name.startswith(f"{prefix}{turn}+")), None)
                if other is None:
                    scratch = Path(tempfile.mkdtemp(prefix=f"{prefix}{turn}+", dir=folder.parent))
                    cleanup.enter_context(locked(scratch))
                    cleanup.callback(_remove_scratch, scratch, folder, lock=True)
                    scratch.chmod(scratch.stat().st_mode | 0o055)  # so that other users can see its lock
                    break
            on_wait()
            with contextlib.suppress(FileNotFoundError), locked(other, fcntl.LOCK_SH):
                pass
        if folder.is_dir():
            copy_permissions(folder, scratch)
        yield scratch


def _is_scratch(path: Path) -> bool:
    ours = {_WHOLE, _STAND_IN, DRAFT, PREVIOUS, PARTS}
    return os.access(path, os.R_OK) and path.is_dir() and ours.issuperset(os.listdir(path))


def _remove_scratch(scratch: Path, folder: Path, lock: bool = False) -> None:
    with locked(folder.parent) if lock else contextlib.nullcontext():
        if (scratch / _WHOLE).exists() and not folder.exists():
            (scratch / _WHOLE).rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)


def copy_permissions(source: Path, target: Path) -> None:
    """The group, the mode and any access lists, as far as this user and the file system allow."""
    with contextlib.suppress(OSError):
        os.chown(target, -1, source.stat().st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)


def move_at_once(folder: Path, scratch: Path, moves: Sequence[Move]) -> None:
    """Rename paths within `folder` and `scratch`, so that whoever opens `folder` finds all of that done or none.

    A stand-in of hard links takes the folder's place meanwhile. The folder itself comes back, since a container may
    have mounted it. Hold the locks of the folder and of its parent.
    """
    aside = scratch / _STAND_IN
    _link_tree(folder, aside)

    def now_at(path: Path) -> Path:
        return aside / path.relative_to(folder) if path.is_relative_to(folder) else path

    with locked(aside), undisturbed():
        _swap(folder, aside)
        done: list[Move] = []
        try:
            for source, target in moves:
                now_at(source).rename(now_at(target))
                done.append((source, target))
        except OSError:  # even a rename can find the disk full
            for source, target in reversed(done):
                now_at(target).rename(now_at(source))
            _swap(folder, aside)
            raise
        _swap(folder, aside)


def _link_tree(source: Path, target: Path) -> None:
    target.mkdir()
    for path in source.iterdir():
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            _link_tree(path, target / path.name)
        else:
            link_or_copy(path, target / path.name)
            if not path.samefile(target / path.name):
                copy_permissions(path, target / path.name)
    copy_permissions(source, target)


def _swap(folder: Path, aside: Path) -> None:
    if not _exchange(folder, aside):
        whole = aside.with_name(_WHOLE)
        folder.rename(whole)
        aside.rename(folder)
        whole.rename(aside)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, where the system can: Linux on a local file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None
        and rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
    )
