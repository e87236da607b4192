"""Noticing damage. FFmpeg hides what it can: it skips bytes and invents pixels, and says so only in its log."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import BinaryIO

import av
import av.logging
from av.container import InputContainer

# Errors in name only, which cameras, and cutting or joining without re-encoding, leave in sound clips. The option
# "explode" cannot replace the log: it stops at these too, and without it H.264 patches some frames and flags none.
_HARMLESS = re.compile(r"\bSEI\b|APP fields|mmco: unref short failure|reference frames .* exceeds max")
_CUT_JPEG = "EOI missing"  # only a warning, though the last pixels are invented
_TRANSPORT_PACKET_BYTES = (188, 192, 204)

Log = list[tuple[int, str, str]]  # each line's level, writer and text


class DamageError(Exception):
    pass


class _FullLog:
    """The log's settings are the whole process's. The first thread to need it turns it on, and the last one back."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._level, self._skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
                av.logging.set_level(av.logging.DEBUG)
                av.logging.set_skip_repeated(False)
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                av.logging.set_level(self._level)
                av.logging.set_skip_repeated(self._skips_repeated)


_full_log = _FullLog()


@contextlib.contextmanager
def captured_log() -> Iterator[Log]:
    """Collect this thread's lines."""
    with _full_log, av.logging.Capture() as lines:
        yield lines


def first_complaint(lines: Log, only_from: str | None = None) -> str | None:
    for level, writer, text in lines:
        is_bad = level <= av.logging.ERROR or text.startswith(_CUT_JPEG)
        if is_bad and only_from in (None, writer) and not _HARMLESS.search(text):
            return text.strip()
    return None


def has_lost_packets(lines: Log) -> bool:
    """Of an MPEG-TS file. They may have held only sound, and joined files give the same line."""
    return any(text.startswith("Continuity check failed") for _, _, text in lines)


@contextlib.contextmanager
def raising_on_damage(only_from: str | None = None) -> Iterator[Log]:
    with captured_log() as lines:
        try:
            yield lines
        except av.FFmpegError as error:
            raise DamageError(first_complaint(lines) or error.strerror) from error
    if complaint := first_complaint(lines, only_from):
        raise DamageError(complaint)


def missing_end(container: InputContainer, file: BinaryIO) -> str | None:
    """Some containers state their size, and FFmpeg does not compare it with the file's."""
    size, stated = os.fstat(file.fileno()).st_size, 0
    place = file.tell()
    file.seek(0)
    head = file.read(8)
    file.seek(place)
    match container.format.name:
        case "avi":
            stated = 8 + int.from_bytes(head[4:], "little", signed=True)  # a writer that cannot seek leaves -1
        case "flv" if (text := container.metadata.get("filesize", "")).isdecimal():
            stated = int(text)
        case "mpegts" if all(size % each for each in _TRANSPORT_PACKET_BYTES):
            return "the file ends within a packet"
    return f"the file ends after {size:,} of its {stated:,} bytes" if size < stated else None
