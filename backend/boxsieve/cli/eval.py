"""`boxsieve eval`: a served detector against labelled photos."""

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from boxsieve.cli import client_flags, flags
from boxsieve.core.class_names import check_ids_are_places, names_by_class, read_class_names
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.core.files import naming_failures
from boxsieve.core.text_files import escaped

_SCORE_THRESHOLD = 0.001  # AP covers the whole curve of precision and recall, so it needs the weak detections too


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="holds the photos")
    add(
        "--labels",
        required=True,
        action=flags.Once,
        type=Path,
        metavar="PATH",
        help="COCO's JSON, or YOLO's data.yaml or label folder",
    )
    add("--json", action="store_true", help="print one object of JSON in place of the tables")
    add("--save", type=Path, metavar="FILE", help="write the detections there as COCO's results")
    add("--class-names", type=Path, metavar="FILE", help="the model's, if it has none or the labels use others")
    add("--num-classes", type=flags.positive, metavar="C", help="the model's, if those names' ids have gaps")
    add("--keypoint-sigmas", type=_sigmas, metavar="S,S,...", help="one for each keypoint (default: COCO's for 17)")
    client_flags.add_client_flags(parser, f"The score threshold is {_SCORE_THRESHOLD}, and the others are the model's.")
    parser.set_defaults(score_threshold=_SCORE_THRESHOLD)


def run(arguments: argparse.Namespace) -> int:
    evaluation = import_extra("boxsieve.evaluation", "evaluation")
    from tqdm import tqdm

    keywords = client_flags.detect_keywords(arguments)
    labels = evaluation.read_labels(arguments.labels, arguments.folder)
    if arguments.save:
        photo_files = [*(photo.path for photo in labels.photos), *labels.unlabelled_photos]
        others = [arguments.class_names, arguments.tls_ca, arguments.tls_certificate, arguments.tls_key]
        _prepare_to_save(arguments.save, {"the labels in": labels.files, "the photo": photo_files, "the input": others})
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
                if not isinstance(outcome, Exception) and model.revision not in (None, outcome.revision):
                    change = f"from revision {model.revision} to {outcome.revision}"
                    raise BoxsieveError(f"{model.name} changed {change} while it was scored: run eval again")
                if error := tally.add(photo, outcome):
                    tqdm.write(escaped(f"boxsieve: {error}"), file=sys.stderr)
    report = tally.report()
    text = json.dumps(report.as_json()) if arguments.json else report.as_text()
    with naming_failures("standard output"):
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


def _prepare_to_save(path: Path, inputs: Mapping[str, Sequence[Path | str | None]]) -> None:
    """Fail now, and not after the last photo. `inputs` are the files that this run reads, by their kind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() or path.is_dir():
        path.open("a").close()
        for kind, files in inputs.items():
            if same := next((file for file in files if file and os.path.exists(file) and path.samefile(file)), None):
                raise BoxsieveError(f"--save would overwrite {kind} {same}")
    if path.is_file() or not path.exists():  # the results are first written beside it
        with naming_failures(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def _sigmas(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        sigmas = [float(each) for each in text.split(",")]
        if all(0 < each < math.inf for each in sigmas):
            return sigmas
    raise argparse.ArgumentTypeError(f"expected positive numbers with commas between, got {text!r}")
