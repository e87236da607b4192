"""From a second network to a detector's next revision, in which that runs on each detection's crop."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.attachments import with_attached
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Attachment
from boxsieve.detectors.runtimes import runtime_for
from boxsieve.detectors.sources.crop_network import read_crop_network
from boxsieve.detectors.sources.image_input import as_flags
from boxsieve.detectors.stored_pipeline import read_pipeline
from boxsieve.detectors.trial.attached import reference_inputs, try_attached
from boxsieve.detectors.trial.references import reference_of, write_reference
from boxsieve.detectors.trial.run import Trial
from boxsieve.detectors.writers.files import write_models
from boxsieve.repository.changes import KEPT_REVISIONS, new_revision
from boxsieve.repository.manifest import sha256_of
from boxsieve.repository.revisions import current_revisions
from boxsieve.steps.plan_reference import PlanReference
from boxsieve.tensorrt.build import write_plan
from boxsieve.tensorrt.recipes import PLAN_FILE, PlanRecipe

_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_TAKEN = ("boxes", "scores", "classes", "indices", "extras", "keypoints", "corners", "masks")  # clients know these


def attach(
    repository: Path,
    detector: str,
    network: Path,
    name: str,
    options: Options,
    *,
    for_classes: Sequence[int] | None = None,
    margin: float = 0.0,
    fp16: bool = False,
    build: bool = True,
    report: Callable[[str], None] = lambda _: None,
    samples: Sequence[Path] = (),
    keep: int = KEPT_REVISIONS,
    command: str | None = None,
) -> int:
    """Add a revision of `detector` that has the output `detection_<name>`, and return its number."""
    if not _NAME.fullmatch(name) or name in _TAKEN:
        raise BoxsieveError(
            f"--as: expected a word of ASCII letters, digits and '_', and none of {', '.join(_TAKEN)}, got {name!r}"
        )
    if not 0 <= margin < math.inf:
        raise BoxsieveError(f"--margin: expected a share of the box's size, 0 or more, got {margin}")
    if detector not in (detectors := current_revisions(repository)):
        raise BoxsieveError(
            f"{repository} has no detector {detector!r}: expected {' or '.join(detectors) or 'an export'}"
        )
    trial = Trial.of(samples, None, False, repository)

    with new_revision(repository, detector, keep, report) as draft:
        if (previous := draft.previous) is None:
            raise BoxsieveError(f"{detector} was deleted from {repository} meanwhile")
        pipeline, runtime = read_pipeline(previous), runtime_for(previous.manifest.target)
        runtime.check(options, fp16, build)
        report(f"Attaching {network} to revision {previous.number} of {detector}")
        file, step = read_crop_network(network, options, f"attached_{name}")
        (width,) = Tensor.declared_by(step.graph.graph.output[0]).dims
        attachment = Attachment(
            name,
            file.known_canvas(),
            file.max_batch_size,
            margin,
            sorted(set(for_classes)) if for_classes else None,
            file.class_names(width),
            str(network),
            sha256_of(network),
            fp16,
        )
        report(f"Crops are prepared as with {as_flags(attachment.canvas)}, and run {attachment.batch_size} at a time")
        pipeline = with_attached(pipeline, runtime.edited_step(step, fp16), attachment)
        manifest = replace(previous.manifest, revision=draft.number, command=command)
        manifest = write_models(draft.folder, pipeline, manifest)
        draft.check_names()
        try_attached(pipeline, trial.samples, report)
        if manifest.plans:
            *earlier, own = manifest.plans
            write_reference(reference_of(step, reference_inputs(attachment), runtime, fp16), draft.folder, own)
            for recipe in earlier:
                _take_over(recipe, previous.folder, draft.folder)
            if build:
                missing = [each for each in manifest.plans if not (draft.folder / each.folder / PLAN_FILE).exists()]
                runtime.build(draft.folder, missing, report)
        draft.commit(manifest)
    return draft.number


def _take_over(recipe: PlanRecipe, old: Path, new: Path) -> None:
    """Copy the plan of a graph that stays as it is: that took minutes to build, and perhaps another machine."""
    if reference := PlanReference.read(old / recipe.folder):
        write_reference(reference, new, recipe)
    if (plan := old / recipe.folder / PLAN_FILE).is_file():
        write_plan(new, recipe, memoryview(plan.read_bytes()))
