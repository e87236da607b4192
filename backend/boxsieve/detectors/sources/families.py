"""Which adapter reads a detector."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx

from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.options import BUILT_IN_DETECTORS, Options
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import hugging_face, layouts, mmdeploy, nms_cut, paddle, rf_detr, rt_detr, ultralytics
from boxsieve.detectors.sources.model_file import read_model
from boxsieve.detectors.sources.onnx_file import OnnxFile
from boxsieve.detectors.sources.overlay import overlay
from boxsieve.detectors.sources.source import METADATA, Source


class Adapter(NamedTuple):
    describe: Callable[[Path, onnx.ModelProto], Source | None]  # None for a file of another family
    pipeline: Callable[[OnnxFile], Pipeline] = nms_cut.pipeline_of_any_graph


# The first that knows a file reads it.
ADAPTERS = [
    Adapter(rf_detr.describe, rf_detr.pipeline),
    Adapter(hugging_face.describe, hugging_face.pipeline),
    Adapter(ultralytics.describe, ultralytics.pipeline),
    Adapter(ultralytics.describe_yolov5),
    Adapter(paddle.describe, paddle.pipeline),
    Adapter(mmdeploy.describe),
    Adapter(rt_detr.describe, rt_detr.pipeline),
    Adapter(lambda path, model: Source()),
]


def pipeline_of(detector: str, options: Options) -> Pipeline:
    """`detector` is a built-in name, or the path of an ONNX file."""
    if detector in BUILT_IN_DETECTORS:
        return import_extra(f"boxsieve.detectors.{detector}", "export").pipeline(overlay(Source(), options))
    if not Path(detector).is_file():
        raise BoxsieveError(f"expected {', '.join(BUILT_IN_DETECTORS)} or the path of an ONNX file, got {detector!r}")
    layouts.check_name(options.layout)
    file, adapter = open_file(Path(detector), options)
    return adapter.pipeline(file)


def open_file(path: Path, options: Options) -> tuple[OnnxFile, Adapter]:
    """Return the file with all that it and the flags say, and its adapter."""
    model = read_model(path)
    source, adapter = next((source, each) for each in ADAPTERS if (source := each.describe(path, model)))
    source = source.knowing(METADATA, **ultralytics.common_facts(model))
    return OnnxFile.of(path, model, overlay(source, options)), adapter
