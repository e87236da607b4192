"""Where a live stream comes from: a URL, which may hold a password, or a local camera."""

import os
import re

from boxsieve.core.errors import BadValueError

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
# Cameras also take a password as a setting: "/video?pwd=...", or "/user=admin&password=...".
_SETTINGS = re.compile(r"[?#;&=].*", re.DOTALL)


def is_stream(source: str) -> bool:
    return is_url(source) or source.startswith(("/dev/video", "/dev/v4l/")) or _is_link_to_camera(source)


def is_url(source: str) -> bool:
    return bool(_URL.match(source.lstrip()))


def without_secrets(source: str) -> str:
    """Return a URL with no user, password or settings, and any other text as it is."""
    if not (url := _URL.search(source)):
        return source
    start = source[: url.start("authority")]
    if "@" in url["rest"]:  # nothing tells where the password ends
        return f"{start}..."
    return start + _SETTINGS.sub("", url["authority"].rpartition("@")[2] + url["rest"])


def checked_address(source: str) -> str:
    """Return the address as FFmpeg takes it."""
    name = without_secrets(source)
    if not is_stream(source):
        raise BadValueError(name, "expected frames, a stream's URL, or a camera such as /dev/video0")
    if not (url := _URL.match(source.strip())):
        return source
    if url["scheme"].lower() not in _SCHEMES:
        raise BadValueError(name, f"expected a URL that starts with {', '.join(f'{each}://' for each in _SCHEMES)}")
    if "@" in url["rest"]:  # FFmpeg would take the user's name for the host, and send it the password
        raise BadValueError(name, "write / ? # in a password as %2F %3F %23, and @ after the host as %40")
    return f"{url['scheme'].lower()}://{url['authority']}{url['rest']}"


def _is_link_to_camera(path: str) -> bool:
    return os.path.islink(path) and os.path.realpath(path).startswith("/dev/video")
