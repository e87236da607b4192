"""From a request's bytes, or its base64 text, to pixels, in bounded memory."""

import binascii
import contextlib
import fcntl
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image

from boxsieve.core.errors import BadValueError
from boxsieve.photos.limits import PhotoLimits
from boxsieve.photos.reading import decode_in_place, open_photo

_PARAMETER = "image_encoding"
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,")
_START_OF_BASE64 = re.compile(rb"\s{0,8}[\w+/-]{32}")  # every format has other bytes among its first 32
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
HUGE_PIXELS = 60_000_000  # 240 MB once decoded, and more than a phone's 50 million


@contextlib.contextmanager
def decoded(
    sent: bytes, name: str, parameters: Mapping[str, Any], limits: PhotoLimits, *, grey: bool = False
) -> Iterator[Image.Image]:
    """Give a request's photo as a scaler takes it. Its pixels are freed as the block ends, also by an error."""
    encoded = _as_binary(sent, name, parameters, limits)
    limits.check_bytes(name, len(encoded))
    header = open_photo(io.BytesIO(encoded), name)
    limits.check_pixels(name, *header.size)
    turn = _only_huge_photo() if header.width * header.height > HUGE_PIXELS else contextlib.nullcontext()
    with turn, contextlib.closing(header), contextlib.closing(decode_in_place(header, name, grey)) as photo:
        yield photo


@contextlib.contextmanager
def _only_huge_photo() -> Iterator[None]:
    """Wait until no other thread, instance or model of this server holds a huge photo.

    Instances are children of one Triton, so its folder in /proc is a lock that they share and that nobody must delete.
    """
    lock = os.open(f"/proc/{os.getppid() or os.getpid()}", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _as_binary(sent: bytes, name: str, parameters: Mapping[str, Any], limits: PhotoLimits) -> bytes:
    """Base64 may be in either alphabet, with or without line breaks, padding and the start of a `data:` URL."""
    url = _DATA_URL.match(sent)
    if _PARAMETER not in parameters:
        if url or _START_OF_BASE64.match(sent):
            advice = f"if it is base64, set the request parameter '{_PARAMETER}' to 'base64'"
            raise BadValueError(name, f"not a photo: {advice}")
        return sent
    if (value := parameters[_PARAMETER]) != "base64":
        raise BadValueError(f"request parameter '{_PARAMETER}'", f"expected 'base64', got {value!r:.80}")
    digits = sent[url.end() if url else 0 :].translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    limits.check_bytes(name, len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise BadValueError(name, f"expected base64, as the request parameter '{_PARAMETER}' says: {error}") from None
