"""`boxsieve eval`: a served detector against labelled photos."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from boxsieve.cli import client_flags, flags
from boxsieve.core.class_names import check_ids_are_places, names_by_class, read_class_names
from boxsieve.core.errors import BoxsieveError, import_extra

_SCORE_THRESHOLD = 0.001  # AP covers the whole curve of precision and recall, so it needs the weak detections too


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds the photos")
    add("--labels", required=True, type=Path, metavar="PATH", help="COCO's JSON, or YOLO's data.yaml or label folder")
    add("--json", action="store_true", help="print one object of JSON in place of the tables")
    add("--save", type=Path, metavar="FILE", help="write the detections there as COCO's results")
    add("--class-names", type=Path, metavar="FILE", help="the model's, if it has none or the labels use others")
    add("--num-classes", type=flags.positive, metavar="C", help="the model's, if those names' ids have gaps")
    add("--keypoint-sigmas", type=_sigmas, metavar="S,S,...", help="one for each keypoint (default: COCO's for 17)")
    client_flags.add_client_flags(parser, f"The score threshold is {_SCORE_THRESHOLD}, and the others are the model's.")
    parser.set_defaults(score_threshold=_SCORE_THRESHOLD)


def run(arguments: argparse.Namespace) -> int:
    keywords = client_flags.detect_keywords(arguments)
    evaluation = import_extra("boxsieve.evaluation", "client")
    from PIL import Image
    from tqdm import tqdm

    Image.MAX_IMAGE_PIXELS = None  # the server's limit decides
    labels = evaluation.read_labels(arguments.labels, arguments.folder)
    if arguments.save:
        _prepare_to_save(arguments.save, arguments.labels)
    with client_flags.open_client(arguments.url, arguments) as client:
        model = client.describe(arguments.model)
        model_limit = None if arguments.tile else model.max_detections  # it bounds each tile, and not their sum
        tally = evaluation.Tally(
            labels,
            _class_names(arguments, model.labels),
            max_detections=min(filter(None, (model_limit, arguments.max_detections)), default=None),
            keypoint_sigmas=arguments.keypoint_sigmas,
        )
        paths = [photo.path for photo in labels.photos]
        outcomes = client.detect_many(
            model.name, paths, in_flight=arguments.concurrency, return_errors=True, **keywords
        )
        with contextlib.closing(outcomes), tqdm(labels.photos, unit="photo", disable=None, leave=False) as photos:
            for photo, outcome in zip(photos, outcomes, strict=True):
                if error := tally.add(photo, outcome):
                    tqdm.write(f"boxsieve: {error}", file=sys.stderr)
    report = tally.report()
    text = json.dumps(report.as_json()) if arguments.json else report.as_text()
    print(flags.printable(text), flush=True)
    for warning in report.warnings():
        flags.report(warning)
    if arguments.save:
        tally.save(arguments.save)
    return 0 if report.is_complete else 1


def _class_names(arguments: argparse.Namespace, served: Sequence[str]) -> Sequence[str]:
    if arguments.class_names is None:
        return served
    names = read_class_names(arguments.class_names)
    if count := arguments.num_classes or len(served):
        return names_by_class(names, count)
    check_ids_are_places(names)
    return names


def _prepare_to_save(path: Path, labels: Path) -> None:
    """Fail now, and not after the last photo."""
    if path.exists() and path.samefile(labels):
        raise BoxsieveError(f"--save would overwrite the labels in {labels}")
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    path.open("a").close()
    if is_new:
        path.unlink()


def _sigmas(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        sigmas = [float(each) for each in text.split(",")]
        if all(0 < each < math.inf for each in sigmas):
            return sigmas
    raise argparse.ArgumentTypeError(f"expected positive numbers with commas between, got {text!r}")
