"""`boxsieve detect`: photos and clips through a running server."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from boxsieve.cli import client_flags
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.core.stream_address import is_stream


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "images",
        nargs="+",
        metavar="IMAGE",
        help="a photo, a folder of photos, a video file, or one live stream: rtsp://..., http://... or /dev/video0",
    )
    add("--json", action="store_true", help="print one line of JSON per photo or frame")
    add("--draw", type=Path, metavar="DIR", help="save each photo or video there with labelled boxes")
    add("--classes", nargs="+", metavar="CLASS", help="only these names or ids, chosen before NMS and the limit")
    client_flags.add_client_flags(parser, "For these requests, in place of the model's defaults.")


def run(arguments: argparse.Namespace) -> int:
    if any(map(is_stream, arguments.images)):
        return _follow_stream(arguments)
    photos = import_extra("boxsieve.cli.photo_run", "client").find_photos(arguments.images)
    return detect_photos(photos, arguments.url, arguments.model, arguments, arguments.concurrency)


def _follow_stream(arguments: argparse.Namespace) -> int:
    if len(arguments.images) > 1:
        raise BoxsieveError("a live stream has no end: give it alone, and run a command for each")
    report_stream = import_extra("boxsieve.cli.stream_run", "video").report_stream
    (source,), keywords = arguments.images, client_flags.detect_keywords(arguments)
    with client_flags.open_client(arguments.url, arguments) as client:
        return int(
            report_stream(client, arguments.model, source, keywords, as_json=arguments.json, draw=arguments.draw)
        )


def detect_photos(
    photos: Sequence[str], url: str, model: str, arguments: argparse.Namespace, concurrency: int | None = None
) -> int:
    """`arguments` holds `json`, `draw` and any of the client's flags."""
    from boxsieve.cli.photo_run import report_photos

    keywords = client_flags.detect_keywords(arguments)
    with client_flags.open_client(url, arguments) as client:
        return report_photos(
            client, model, photos, keywords, as_json=arguments.json, draw=arguments.draw, in_flight=concurrency
        )
