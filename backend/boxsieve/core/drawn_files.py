"""The files that `--draw` writes, and the one rule for which may be written over.

Each ends with a mark that tells which input it shows. Only a file with the same input's mark is ever replaced. An
editor does not keep the mark, so a picture that was saved again is the user's.
"""

import contextlib
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from boxsieve.core.files import naming_failures

_LONGEST_STEM_BYTES = 230  # a file name has at most 255
_NAME = re.compile(r"(.*)_boxes(?:_[0-9]+)?(\.jpg|\.png|\.mp4)", re.DOTALL)
# An MP4's "free" box, which players skip. Readers of JPEG and PNG stop before it.
_MARK_BYTES = 48
_MARK_START = _MARK_BYTES.to_bytes(4, "big") + b"freeDrawn by boxsieve "
TRIAL_MARK = (_MARK_START + b"in a trial").ljust(_MARK_BYTES)  # export's picture, whose name the user chooses


def is_drawn(file: str) -> bool:
    return bool(_NAME.fullmatch(Path(file).name)) and _ending(Path(file)).startswith(_MARK_START)


def is_free_for_trial(path: Path) -> bool:
    return not path.is_file() or not path.stat().st_size or _ending(path) == TRIAL_MARK


class DrawingFolder:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        # Each of these is by a stem and a suffix.
        self._unread: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._numbers: dict[tuple[str, str], Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._earlier: dict[tuple[str, str, bytes], list[Path]] = defaultdict(list)  # and by the mark
        for name in sorted(os.listdir(folder)):
            if match := _NAME.fullmatch(name):
                self._unread[match[1], match[2]].append(folder / name)

    @contextlib.contextmanager
    def writing(self, source: str, suffix: str, stem: str | None = None) -> Iterator[Path]:
        """Yield the path at which `source`, a file or a stream, may be drawn. What is written there is marked."""
        stem = os.fsencode(stem or Path(source).stem)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        mark = self._mark(source)
        path = self._earlier_drawing(stem, suffix, mark) or self._new_file(stem, suffix)
        try:
            yield path
        finally:
            _finish(path, mark)

    def _mark(self, source: str) -> bytes:
        """By the way from this folder, so that both may move together. Only a hash goes with a shared picture."""
        place = os.path.relpath(source, self._folder) if os.path.exists(source) else source
        return (_MARK_START + hashlib.sha256(os.fsencode(place)).hexdigest().encode())[:_MARK_BYTES]

    def _earlier_drawing(self, stem: str, suffix: str, mark: bytes) -> Path | None:
        for path in self._unread.pop((stem, suffix), []):
            if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:  # a link is the user's doing
                self._earlier[stem, suffix, _ending(path)].append(path)
        earlier = self._earlier[stem, suffix, mark]
        return earlier.pop(0) if earlier else None

    def _new_file(self, stem: str, suffix: str) -> Path:
        """The file system decides what is free, so another process or another case of a name cannot get it too."""
        while True:
            number = next(self._numbers[stem, suffix])
            path = self._folder / (f"{stem}_boxes{suffix}" if number == 1 else f"{stem}_boxes_{number}{suffix}")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path


def _finish(path: Path, mark: bytes) -> None:
    if not (ending := _ending(path)):
        path.unlink(missing_ok=True)
    elif ending != mark:
        with naming_failures(path), path.open("ab") as file:
            file.write(mark)


def _ending(path: Path) -> bytes:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MARK_BYTES, 0))
        return file.read()
