"""From a detector to a model repository that Triton loads as it is."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.edits.order import with_edited_graphs
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Target
from boxsieve.detectors.repository import SHARED_FILES, check_addable, replacing, write_marker
from boxsieve.detectors.sources.families import pipeline_of
from boxsieve.detectors.trial.run import Trial
from boxsieve.detectors.writers.files import write_models
from boxsieve.tensorrt.build import build_plans, build_script, import_tensorrt
from boxsieve.tensorrt.script import BUILD_SCRIPT

_MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def export(
    detector: str,
    out: Path,
    options: Options,
    *,
    name: str | None = None,
    target: Target = "cpu",
    fp16: bool = False,
    build: bool = True,
    fuse: bool = False,
    report: Callable[[str], None] = lambda _: None,
    samples: Sequence[Path] = (),
    draw: Path | None = None,
    trust_layout: bool = False,
) -> str:
    """Export a built-in detector or an ONNX file, and return the name of its photo model.

    It is tried on the `samples`, or else on a photo of the package's, and the first is drawn in `draw`.
    """
    name = re.sub(r"^\W|[^\w.-]", "_", Path(detector).stem, flags=re.ASCII) if name is None else name
    if not _MODEL_NAME.fullmatch(name):
        raise BoxsieveError(f"--name: expected letters, digits, '_', '.' and '-', got {name!r}")
    if name in SHARED_FILES:
        raise BoxsieveError(f"--name: {name} is the name of a file in the repository, so choose another")
    if target == "tensorrt" and build:
        import_tensorrt()  # fail before the slow part
    trial = Trial.of(samples, draw, trust_layout, out)

    with replacing(out, report) as repository:
        report(f"Exporting {detector}")
        pipeline = pipeline_of(detector, options)
        for note in pipeline.notes:
            report(note)
        recipes = write_models(repository, with_edited_graphs(pipeline, target, fp16), name, target, fuse)
        trial.run(pipeline, name, report)
        if target == "tensorrt":
            (repository / BUILD_SCRIPT).write_text(build_script(recipes), encoding="utf-8")
            (repository / BUILD_SCRIPT).chmod(0o755)
        write_marker(repository, name, target)
        if target == "tensorrt" and build:
            check_addable(repository, out)
            report("Building the TensorRT plans, which can take minutes")
            build_plans(repository, recipes)
    return name
