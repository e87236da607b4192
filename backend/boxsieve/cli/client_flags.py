"""The flags of the commands that ask a server, and the client and keywords that they stand for."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from boxsieve.cli import flags
from boxsieve.core.errors import BoxsieveError, RefusalError, import_extra

if TYPE_CHECKING:  # `--help` works without the client's extra
    from boxsieve.client import Client
    from boxsieve.client.options import DetectKeywords


def add_client_flags(parser: argparse.ArgumentParser, nms_description: str) -> None:
    add = parser.add_argument
    add("--model", required=True, action=flags.Once, metavar="NAME", help="a detector that boxsieve export wrote")
    add("--url", default="localhost:8001", help="host and port of Triton's gRPC service (default: %(default)s)")
    add("--concurrency", type=flags.positive, metavar="N", help="requests in flight (default: enough for two batches)")
    flags.add_nms_flags(parser, nms_description)
    add_tile_flags(parser)
    add = parser.add_argument_group("Connection").add_argument
    add("--deadline", type=float, metavar="SECONDS", help="for a request in its turn, with retries (default: 300)")
    add("--wait", action="store_true", help="wait that long for a server that is still starting")
    add("--header", type=_header, action="append", metavar="'NAME: VALUE'", help="for a proxy; may be repeated")
    add("--trusted-network", action="store_true", help="let headers travel beyond this machine without TLS")
    add("--tls", action="store_true", help="encrypt the connection; each of the next four implies it")
    add("--tls-ca", metavar="PEM", help="trust this authority, in place of the public ones")
    add("--tls-certificate", metavar="PEM", help="for a server that checks its clients")
    add("--tls-key", metavar="PEM", help="that certificate's private key")
    add("--tls-server-name", metavar="NAME", help="in the server's certificate, if that is not the URL's host")


def add_tile_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Tiles", "For small objects in large photos.").add_argument
    add("--tile", type=flags.positive, metavar="N", help="also send tiles of N x N pixels, and merge the answers")
    add("--tile-overlap", type=float, metavar="F", help="share of a tile's side, up to 0.9 (default: 0.3)")


def open_client(url: str, arguments: argparse.Namespace) -> "Client":
    package = import_extra("boxsieve.client", "client")
    tls = package.Tls(**{name: getattr(arguments, f"tls_{name}", None) for name in package.Tls._fields})
    with _as_usage_error():
        return package.Client(
            url,
            headers=dict(getattr(arguments, "header", None) or ()),
            tls=tls if any(tls) else getattr(arguments, "tls", False),
            **_given(arguments, "deadline", "wait", "trusted_network"),
        )


def detect_keywords(arguments: argparse.Namespace) -> "DetectKeywords":
    """Return the keywords of `Client.detect` and `detect_many`."""
    names = "score_threshold", "iou_threshold", "max_detections", "classes", "tile", "tile_overlap"
    keywords = _given(arguments, *names)
    if "tile_overlap" in keywords and "tile" not in keywords:
        raise BoxsieveError("--tile-overlap needs --tile")
    with _as_usage_error():
        import_extra("boxsieve.client.options", "client").read_options(keywords)
    return keywords


def _given(arguments: argparse.Namespace, *names: str) -> Any:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise BoxsieveError(str(error)) from error


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("expected a name, a colon and a value")
    return name.strip(), value.strip()
