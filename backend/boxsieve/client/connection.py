"""A gRPC channel to Triton whose calls can be awaited, and what their failures mean."""

import asyncio
import contextlib
import enum
import functools
import ipaddress
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2

from boxsieve.core.errors import BadValueError, BoxsieveError

_SERVICE = "/inference.GRPCInferenceService/"
_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,  # else a server that is back goes unnoticed for up to two minutes
    "grpc.use_local_subchannel_pool": 1,  # else a new client inherits another's failed connection
    "grpc.keepalive_time_ms": 310_000,  # Triton hangs up on pings that are under 300 s apart, or come between calls
    "grpc.keepalive_timeout_ms": 20_000,  # on Linux, also for any sent bytes that are not acknowledged
}
# A balancer drops an idle connection without a word, usually after a minute or more, and Triton allows no ping on one.
# gRPC's own idle timeout ends only a channel's first connection.
_IDLE_SECONDS = 50
_CLOSING_SECONDS = 3  # for calls that nobody waits for any more


class Tls(NamedTuple):
    """Paths of PEM files. Without `ca`, the server's certificate must come from a public authority."""

    ca: str | os.PathLike[str] | None = None
    certificate: str | os.PathLike[str] | None = None  # with `key`, for a server that checks its clients
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None  # the name in the server's certificate, if that is not the URL's host


class Cause(enum.Enum):
    BUSY = enum.auto()  # a queue was full, or the request waited too long in it
    AWAY = enum.auto()  # no connection, or a server that is starting or stopping
    SILENT = enum.auto()  # no answer in time
    NO_MODEL = enum.auto()
    CHANGED = enum.auto()  # the model is no longer the one that the request was written for
    DENIED = enum.auto()
    FAILED = enum.auto()  # this request, for a reason of its own


# These decide first, since Triton has one status for a full queue, a missing model and a server that stops.
_CAUSES_BY_WORDS = {
    "Exceeds maximum queue size|timeout expired": Cause.BUSY,
    "Request for unknown model|(?i:invalid model name)": Cause.NO_MODEL,
    "unexpected inference output": Cause.CHANGED,
    "Stub process .* is not healthy": Cause.AWAY,  # a model's process has died, and a restart follows
}
_CAUSES_BY_STATUS = {
    grpc.StatusCode.UNAVAILABLE: Cause.AWAY,
    grpc.StatusCode.CANCELLED: Cause.AWAY,  # by a server that stops
    grpc.StatusCode.DEADLINE_EXCEEDED: Cause.SILENT,
    grpc.StatusCode.UNAUTHENTICATED: Cause.DENIED,
    grpc.StatusCode.PERMISSION_DENIED: Cause.DENIED,
}


class CallError(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Connection:
    """It belongs to no event loop, unlike a channel of `grpc.aio`, so any thread's loop may use it.

    An inference that has been sent is left to end, even if its caller is cancelled or its time runs out: one that is
    cancelled, or whose gRPC deadline expires, can crash Triton 2.51. The server's queues bound how many there are.
    """

    def __init__(self, url: str, headers: Mapping[str, str], tls: Tls | bool, trusted_network: bool) -> None:
        _check_url(url)
        self.url, self.has_answered, self._is_closed = url, False, False
        self._headers = [_checked_header(name, value) for name, value in headers.items()]
        if headers and not (tls or trusted_network or _is_loopback(url)):
            raise BadValueError(
                "headers",
                f"anyone on the way to {url} could read them: use TLS, "
                "or say that the network is trusted, with --trusted-network or trusted_network=True",
            )
        self._calls: set[grpc.Future] = set()
        self._open = _channel_opener(url, Tls() if tls is True else tls or None)
        self._channel, self._used_at, self._lock = self._open(), time.time(), threading.Lock()

    async def call(self, method: str, request: Any, seconds: float) -> Any:
        """`request` is a message or its bytes. Raises `CallError`."""
        encoded = request if isinstance(request, bytes) else request.SerializeToString()
        call = self._start(method, encoded, None if method == "ModelInfer" else seconds)
        try:
            await asyncio.wait_for(_ended(call), seconds)
        except TimeoutError:
            raise CallError(Cause.SILENT, "no answer in time") from None
        if call.code() is not grpc.StatusCode.OK:
            self._check_is_open()
            message = call.details() or call.code().name
            raise CallError(_cause(call.code(), message), message)
        self.has_answered = True
        return call.result()

    async def close(self) -> None:
        with self._lock:
            self._is_closed = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    for call in self._calls.copy():
                        await _ended(call)
        finally:
            self._channel.close()

    def _start(self, method: str, request: bytes, seconds: float | None) -> grpc.Future:
        parse = getattr(service_pb2, f"{method}Response").FromString
        with self._lock:
            self._check_is_open()
            if not self._calls and time.time() > self._used_at + _IDLE_SECONDS:
                self._channel.close()
                self._channel = self._open()
            send = self._channel.unary_unary(_SERVICE + method, response_deserializer=parse)
            call = send.future(request, seconds, self._headers)
            self._calls.add(call)  # gRPC cancels a call that nobody holds
        call.add_done_callback(self._note_end)
        return call

    def _note_end(self, call: grpc.Future) -> None:
        self._used_at = time.time()  # unlike the monotonic clock, it runs while a laptop sleeps
        self._calls.discard(call)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise BoxsieveError("the client is closed")


def _cause(code: grpc.StatusCode, message: str) -> Cause:
    by_words = (cause for words, cause in _CAUSES_BY_WORDS.items() if re.search(words, message))
    return next(by_words, _CAUSES_BY_STATUS.get(code, Cause.FAILED))


async def _ended(call: grpc.Future) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    call.add_done_callback(wake)
    await done.wait()


def _check_url(url: str) -> None:
    if "://" in url:
        raise BoxsieveError(
            f"url: expected the host and port of Triton's gRPC service, as in localhost:8001, got {url}"
        )


def _is_loopback(url: str) -> bool:
    """By the text alone: what another name resolves to may change before the connection is made."""
    host = re.sub(r":[0-9]+$", "", url).removeprefix("[").removesuffix("]")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost" or url.startswith(("unix:/", "unix-abstract:"))
    return address.is_loopback or address.is_unspecified  # a connection to 0.0.0.0 stays here too


def _checked_header(name: str, value: str) -> tuple[str, str]:
    """A value may be a secret, so no message shows it."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise BadValueError("headers", f"expected names of letters, digits, '-', '_' and '.', got {name!r}")
    if not isinstance(value, str) or not (value.isascii() and value.isprintable()):
        raise BadValueError("headers", f"expected printable ASCII text as the value of {name}")
    return name.lower(), value


def _channel_opener(url: str, tls: Tls | None) -> Callable[[], grpc.Channel]:
    options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS.items())
    if _is_loopback(url):  # else the environment's http_proxy would get photos and headers
        options.append(("grpc.enable_http_proxy", 0))
    if tls is None:
        return functools.partial(grpc.insecure_channel, url, options)
    if (tls.certificate is None) != (tls.key is None):
        raise BadValueError("tls", "expected a certificate and its key together, got only one")
    if tls.server_name is not None:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    credentials = grpc.ssl_channel_credentials(*map(_read_pem, (tls.ca, tls.key, tls.certificate)))
    return functools.partial(grpc.secure_channel, url, credentials, options)


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN " not in (content := Path(path).read_bytes()):
        raise BadValueError("tls", f"expected a PEM file, got {path}")
    return content
