"""`boxsieve detect`: photos through a running server."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from boxsieve.cli import flags
from boxsieve.core.errors import import_extra


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="a photo, or a folder of photos")
    add("--model", required=True, metavar="NAME", help="an ensemble that boxsieve export wrote")
    add("--url", default="localhost:8001", help="host and port of Triton's gRPC service (default: %(default)s)")
    add("--json", action="store_true", help="print one line of JSON per photo")
    add("--draw", type=Path, metavar="DIR", help="save each photo there with labelled boxes")
    add("--concurrency", type=flags.positive, metavar="N", help="requests in flight (default: enough for two batches)")
    flags.add_nms_flags(parser, "For these requests, in place of the model's defaults.")


def run(arguments: argparse.Namespace) -> int:
    photos = import_extra("boxsieve.cli.photo_run", "client").find_photos(arguments.images)
    return detect_photos(photos, arguments.url, arguments.model, arguments, arguments.concurrency)


def detect_photos(
    photos: Sequence[str], url: str, model: str, arguments: argparse.Namespace, concurrency: int | None = None
) -> int:
    """`arguments` holds `json`, `draw` and the NMS flags."""
    from boxsieve.cli.photo_run import detect_all
    from boxsieve.client.model_client import Client

    parameters = {name: getattr(arguments, name) for name in ("score_threshold", "iou_threshold", "max_detections")}
    with Client(url, model, parameters) as client:
        return detect_all(client, photos, as_json=arguments.json, draw=arguments.draw, concurrency=concurrency)
