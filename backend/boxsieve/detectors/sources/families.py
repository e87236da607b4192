"""Which source adapter reads a user's ONNX file."""

from pathlib import Path

from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Pipeline, Target
from boxsieve.detectors.sources import hugging_face, layouts, nms_cut, rt_detr, ultralytics
from boxsieve.detectors.sources.onnx_file import OnnxFile, read_model

# The first that recognises a file reads it. Any other file is a head of one of the layouts.
_ADAPTERS = (
    (ultralytics.recognises, ultralytics.pipeline),
    (nms_cut.recognises, nms_cut.pipeline),
    (rt_detr.recognises, rt_detr.pipeline),
)


def file_pipeline(path: Path, options: Options, target: Target) -> Pipeline:
    layouts.check_name(options.layout)
    model = read_model(path)
    if hugging_face.recognises(path, model, options):  # the files beside it give its input's size
        return hugging_face.pipeline(path, model, options, target)
    file = OnnxFile.of(path, model, options, ultralytics.hints(model))
    for recognises, pipeline in _ADAPTERS:
        if recognises(file):
            return pipeline(file, target)
    return layouts.pipeline(layouts.outputs_of(file), target)
