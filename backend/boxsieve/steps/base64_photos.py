"""Photos as text, so that JSON can carry them: the request parameter `image_encoding`."""

import binascii
import re
from collections.abc import Mapping
from typing import Any

from boxsieve.core.errors import BadValueError
from boxsieve.photos.limits import PhotoLimits

_PARAMETER = "image_encoding"
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,")
_START_OF_BASE64 = re.compile(rb"\s{0,8}[\w+/-]{32}")  # every format has other bytes among its first 32
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def wants_base64(parameters: Mapping[str, Any]) -> bool:
    if _PARAMETER not in parameters:
        return False
    if (value := parameters[_PARAMETER]) != "base64":
        raise BadValueError(f"request parameter '{_PARAMETER}'", f"expected 'base64', got {value!r:.80}")
    return True


def refuse_base64(encoded: bytes, name: str) -> None:
    if _DATA_URL.match(encoded) or _START_OF_BASE64.match(encoded):
        raise BadValueError(name, f"not a photo: if it is base64, set the request parameter '{_PARAMETER}' to 'base64'")


def decode_base64(text: bytes, name: str, limits: PhotoLimits) -> bytes:
    """Take either alphabet, with or without line breaks, padding and the start of a `data:` URL."""
    start = url.end() if (url := _DATA_URL.match(text)) else 0
    digits = text[start:].translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    limits.check_bytes(name, len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise BadValueError(name, f"expected base64, as the request parameter '{_PARAMETER}' says: {error}") from None
