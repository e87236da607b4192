"""Noticing damage. FFmpeg hides what it can: it skips bytes and invents pixels, and says so only in its log."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import av
import av.logging
from av.container import InputContainer

# Below the level of an error, but pixels are lost.
_LOST_PIXELS = re.compile("concealing|undecodable NALU|Error parsing NAL|corrupt|overread|EOI missing", re.IGNORECASE)
# Errors in name only, which cameras and cutting without re-encoding leave in sound clips.
_HARMLESS = re.compile(r"\bSEI\b|APP fields|mmco: unref short failure|reference frames .* exceeds max")
_TRANSPORT_PACKET_BYTES = (188, 192, 204)


class DamageError(Exception):
    pass


@contextlib.contextmanager
def captured_log() -> Iterator[list[tuple[int, str, str]]]:
    """Collect this thread's lines, each with its level and its writer. The settings are the process's, so go back."""
    level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.INFO)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as lines:
            yield lines
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)


def first_complaint(lines: list[tuple[int, str, str]], only_from: str | None = None) -> str | None:
    for level, writer, text in lines:
        is_bad = level <= av.logging.ERROR or _LOST_PIXELS.search(text)
        if is_bad and only_from in (None, writer) and not _HARMLESS.search(text):
            return text.strip()
    return None


@contextlib.contextmanager
def raising_on_damage(only_from: str | None = None) -> Iterator[None]:
    with captured_log() as lines:
        try:
            yield
        except av.FFmpegError as error:
            raise DamageError(first_complaint(lines) or error.strerror) from error
    if complaint := first_complaint(lines, only_from):
        raise DamageError(complaint)


def missing_end(container: InputContainer, file: BinaryIO) -> str | None:
    """Some containers state their size, and FFmpeg does not compare it with the file's."""
    size, stated = os.fstat(file.fileno()).st_size, 0
    match container.format.name:
        case "avi":
            place = file.tell()
            file.seek(4)
            stated = 8 + int.from_bytes(file.read(4), "little", signed=True)  # a writer that cannot seek leaves -1
            file.seek(place)
        case "flv" if (text := container.metadata.get("filesize", "")).isdecimal():
            stated = int(text)
        case "mpegts" if all(size % each for each in _TRANSPORT_PACKET_BYTES):
            return "the file ends within a packet"
    return f"the file ends after {size:,} of its {stated:,} bytes" if size < stated else None
