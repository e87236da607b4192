"""Machine code on disk, for both engines: one checksummed file for each key, which one process compiles.

What is loaded from here runs, so the folders that we choose ourselves must be beyond the reach of other users.
"""

import contextlib
import functools
import hashlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from boxsieve.core.undisturbed import undisturbed

_LOG = logging.getLogger("boxsieve")
_SUFFIX = ".compiled"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEPT_FILES = 64  # in a folder. Each release, edit and type of processor adds some
_IS_POSIX = sys.platform != "win32"

_unsaved: dict[str, bytes] = {}
_compiling = threading.Lock()


class _Folder(NamedTuple):
    path: Path
    is_trusted: bool  # whoever owns it

    def accepts(self, status: os.stat_result) -> bool:
        return self.is_trusted or not _IS_POSIX or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def cached(name: str, depends_on: object, build: Callable[[], bytes]) -> bytes:
    """Return what `build` gave for this name and this `repr` of `depends_on`, calling it if no sound file has that."""
    file_name = _file_name(name, depends_on)
    if (code := _read(file_name)) is None:
        with _compiling, _one_process_at_a_time(name):
            if (code := _read(file_name)) is None:
                _write(file_name, code := build())
    return code


def recall(name: str, depends_on: object) -> bytes | None:
    """With `remember`, for what grows from run to run."""
    return _read(_file_name(name, depends_on))


def remember(name: str, depends_on: object, content: bytes) -> None:
    _write(_file_name(name, depends_on), content)


def _file_name(name: str, depends_on: object) -> str:
    return f"{name}-{hashlib.sha256(ascii(depends_on).encode()).hexdigest()[:32]}{_SUFFIX}"


def seal(name: str, code: bytes) -> bytes:
    """The checksum covers the name, so a file is no good under another's."""
    return hashlib.sha256(name.encode() + code).digest() + code


def unseal(name: str, sealed: bytes) -> bytes | None:
    code = sealed[_CHECKSUM_BYTES:]
    return code if seal(name, code) == sealed else None


def _folders() -> Iterator[_Folder]:
    if chosen := os.environ.get("BOXSIEVE_CACHE_DIR"):
        yield _Folder(Path(chosen), is_trusted=True)
    if numbas := os.environ.get("NUMBA_CACHE_DIR"):
        yield _Folder(Path(numbas, "boxsieve"), is_trusted=True)
    yield _Folder(Path(__file__).parents[1] / "__pycache__", is_trusted=True)  # Python itself runs what is in there
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if users.is_absolute():  # not so for a user without a home
        yield _Folder(users / "boxsieve" / "compiled", is_trusted=False)
    with contextlib.suppress(FileNotFoundError):  # no temporary folder can be written
        with undisturbed():  # its first call holds a lock
            shared = tempfile.gettempdir()
        yield _Folder(Path(shared, f"boxsieve-cache-{os.geteuid() if _IS_POSIX else 'own'}"), is_trusted=False)


def _writable_folders() -> Iterator[Path]:
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.path.mkdir(0o777 if folder.is_trusted else 0o700, parents=True, exist_ok=True)
            if folder.accepts(folder.path.stat()):
                tempfile.TemporaryFile(dir=folder.path).close()
                yield folder.path


def _read(file_name: str) -> bytes | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            if folder.accepts(folder.path.stat()):
                with (folder.path / file_name).open("rb") as file:
                    # The folder may have been swapped since it was checked.
                    if folder.accepts(os.fstat(file.fileno())) and (code := unseal(file_name, file.read())):
                        return code
    return _unsaved.get(file_name)


def _write(file_name: str, code: bytes) -> None:
    for folder in _writable_folders():
        try:
            with tempfile.TemporaryDirectory(dir=folder) as work:  # other processes never see half a file
                written = Path(work, file_name)
                written.write_bytes(seal(file_name, code))
                written.chmod(0o644)  # an image's builder compiles for its users
                written.replace(folder / file_name)
        except OSError:  # such as a full disk
            continue
        with contextlib.suppress(OSError):
            for old in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime)[:-_KEPT_FILES]:
                old.unlink()
        return
    _unsaved[file_name] = code
    _warn_once()


@functools.cache
def _warn_once() -> None:
    _LOG.warning(
        "boxsieve cannot save its compiled code, so each run compiles it again. "
        "Set BOXSIEVE_CACHE_DIR to a folder that can be written."
    )


@contextlib.contextmanager
def _one_process_at_a_time(name: str) -> Iterator[None]:
    """Triton's models load side by side. Where files cannot be locked, each compiles for itself."""
    with contextlib.ExitStack() as stack:
        if _IS_POSIX and (folder := next(_writable_folders(), None)):
            with contextlib.suppress(OSError):
                lock = os.open(folder / f"{name}.lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, lock)
                try:
                    os.lockf(lock, os.F_TLOCK, 0)  # unlike with `flock`, a forked child does not hold it too
                except (BlockingIOError, PermissionError):
                    _LOG.warning("boxsieve is waiting for another process, which compiles the code that it needs.")
                    os.lockf(lock, os.F_LOCK, 0)
        yield


def _renew_lock() -> None:
    global _compiling
    _compiling = threading.Lock()


if _IS_POSIX:
    os.register_at_fork(after_in_child=_renew_lock)  # the thread that held it is not in the child
