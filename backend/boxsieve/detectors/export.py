"""From a detector to a model repository that Triton loads as it is."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from anyascii import anyascii

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.attachments import with_attached_of
from boxsieve.detectors.options import BUILT_IN_DETECTORS, Options
from boxsieve.detectors.runtimes import DEFAULT_TARGET, runtime_for
from boxsieve.detectors.sources.families import pipeline_of
from boxsieve.detectors.trial.attached import reference_inputs, try_attached
from boxsieve.detectors.trial.references import record, write_reference
from boxsieve.detectors.trial.run import Trial
from boxsieve.detectors.writers.files import write_models
from boxsieve.repository.changes import KEPT_REVISIONS, Draft, new_revision
from boxsieve.repository.manifest import Manifest, sha256_of

_MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def export(
    detector: str,
    out: Path,
    options: Options,
    *,
    name: str | None = None,
    target: str = DEFAULT_TARGET,
    fp16: bool = False,
    build: bool = True,
    fuse: bool = False,
    report: Callable[[str], None] = lambda _: None,
    samples: Sequence[Path] = (),
    draw: Path | None = None,
    trust_layout: bool = False,
    keep: int = KEPT_REVISIONS,
    detach: Sequence[str] = (),
    command: str | None = None,
) -> str:
    """Export a built-in detector or an ONNX file as a new revision, and return the name of its photo model.

    It is tried on the `samples`, or else on a photo of the package's, and the first is drawn in `draw`.
    The networks that are attached to the current revision stay, but for those in `detach`.
    """
    is_named = name is not None
    name = _default_name(detector) if name is None else name
    if not _MODEL_NAME.fullmatch(name):
        raise BoxsieveError(f"--name: expected ASCII letters, digits, '_', '.' and '-', got {name!r}")
    runtime = runtime_for(target)
    runtime.check(options, fp16, build)
    trial = Trial.of(samples, draw, trust_layout, out)

    with new_revision(out, name, keep, report) as draft:
        if not is_named:
            _check_same_file_name(detector, draft)
        report(f"Exporting {detector}")
        given = {key: value for key, value in dataclasses.asdict(options).items() if value is not None}
        manifest = Manifest(
            name,
            draft.number,
            target,
            fuse,
            source=detector,
            sha256=_source_sha256(detector, options),
            command=command,
            flags=given | {"fp16": fp16},
        )
        pipeline = pipeline_of(detector, options)
        for note in runtime.notes(pipeline):
            report(note)
        served = with_attached_of(draft.previous, runtime.edited(pipeline, fp16), runtime.on_gpu, detach)
        manifest = write_models(draft.folder, served, manifest)
        draft.check_names()
        references = trial.run(pipeline, name, runtime, fp16, report)
        try_attached(served, trial.samples, report)
        if runtime.on_gpu:
            references += [record(step.graph, reference_inputs(attachment)) for step, attachment in served.attached]
        for reference, recipe in zip(references, manifest.plans or (), strict=True):
            write_reference(reference, draft.folder, recipe)
        if build:
            runtime.build(draft.folder, manifest.plans or (), report)
        draft.commit(manifest)
    return name


def _default_name(detector: str) -> str:
    """It is ASCII, since a model's process may run in a locale that can open no other path."""
    return re.sub(r"^\W|[^\w.-]", "_", anyascii(Path(detector).stem), flags=re.ASCII)


def _check_same_file_name(detector: str, draft: Draft) -> None:
    """Two files whose names differ only in what a model's name cannot hold are two detectors."""
    earlier = draft.previous and draft.previous.manifest.source
    if earlier and Path(earlier).stem != Path(detector).stem and _default_name(earlier) == draft.name:
        raise BoxsieveError(
            f"{Path(detector).name} would become the model {draft.name}, as {Path(earlier).name} did: "
            f"give it another --name, or --name {draft.name} to make it that model's next revision"
        )


def _source_sha256(detector: str, options: Options) -> str | None:
    """Weights that a framework downloads have no file of the user's. A saved folder gives that of its largest."""
    path = options.weights if detector in BUILT_IN_DETECTORS else Path(detector)
    if path is not None and path.is_dir() and detector in BUILT_IN_DETECTORS:
        path = max(path.iterdir(), key=lambda each: each.stat().st_size, default=None)
    return sha256_of(path) if path is not None and path.is_file() else None
