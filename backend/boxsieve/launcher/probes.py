"""Asking a running Triton what it is doing."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import time
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from boxsieve.backend.metrics import PUBLISH_SECONDS

_NOT_READY = (HTTPStatus.BAD_REQUEST, HTTPStatus.SERVICE_UNAVAILABLE)  # a restricted API answers otherwise
_PLAIN_NAME = re.compile(r"[\w.@+,-]+", re.ASCII)  # Triton does not unquote a URL, so it would not know another
_CRASH_SIGNALS = 1 << signal.SIGSEGV | 1 << signal.SIGABRT  # those that Triton handles
_WORK_IN_HAND = ("nv_inference_pending_request_count", "boxsieve_requests_in_progress")
_WORK_DONE = ("nv_inference_request_success", "nv_inference_request_failure")


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def is_handling_a_crash(pid: int) -> bool:
    """A signal is blocked in the thread that handles it. A thread that blocks all signals does not count."""
    with contextlib.suppress(OSError):  # a thread or the process has just ended
        for status in Path(f"/proc/{pid}/task").glob("*/status"):
            if found := re.search(rb"^SigBlk:\s*(\w+)", status.read_bytes(), re.MULTILINE):
                blocked = int(found[1], 16) << 1
                if blocked & _CRASH_SIGNALS and not blocked & 1 << signal.SIGUSR2:
                    return True
    return False


class Child(NamedTuple):
    words: list[str]  # its command line
    status: int | None  # its return code, if it has ended and its parent has not collected it


def children(parent: int) -> dict[int, Child]:
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it is gone by now
            state, its_parent, *_, wait_status = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(its_parent) == parent:
                words = os.fsdecode(Path("/proc", pid, "cmdline").read_bytes()).split("\0")
                found[int(pid)] = Child(words, os.waitstatus_to_exitcode(int(wait_status)) if state == b"Z" else None)
    return found


def broken_models(http_address: str) -> set[str]:
    """Return the models that are loaded, and yet say that they are not ready."""
    status, index = ask(http_address, "POST", "/v2/repository/index")
    loaded = [each for each in json.loads(index) if each.get("state") == "READY"] if status == HTTPStatus.OK else []
    broken = set()
    for model in (each for each in loaded if _PLAIN_NAME.fullmatch(each["name"])):
        status, _ = ask(http_address, "GET", f"/v2/models/{model['name']}/versions/{model['version']}/ready")
        if status in _NOT_READY:
            broken.add(model["name"])
    return broken


def fetch(address: str, path: str) -> str | None:
    """Return a page, or None if the server does not answer with one."""
    status, page = ask(address, "GET", path)
    return page if status == HTTPStatus.OK else None


def ask(address: str, method: str, path: str, body: str | None = None, seconds: float = 5) -> tuple[int | None, str]:
    """Return a status, if the server answers, and a page. Proxy settings do not apply."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=seconds)) as connection:
        try:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException):
            return None, ""


def metric_sum(page: str, prefixes: str | tuple[str, ...]) -> float:
    """Add up the samples of a metrics page whose lines start with one of the prefixes."""
    return sum(float(line.rpartition(" ")[2]) for line in page.splitlines() if line.startswith(prefixes))


def wait_until_idle(metrics_address: str, timeout_seconds: float) -> None:
    """Return once no request is queued or running, and none has ended since the gauges were last published."""
    deadline, done_before = time.monotonic() + timeout_seconds, None
    while time.monotonic() < deadline and (page := fetch(metrics_address, "/metrics")) is not None:
        done = metric_sum(page, _WORK_DONE)
        if done == done_before and not metric_sum(page, _WORK_IN_HAND):
            return
        done_before = done
        time.sleep(2 * PUBLISH_SECONDS)
