"""torchvision's Faster R-CNN."""

from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources.rcnn import box_pipeline
from boxsieve.detectors.sources.torchvision_models import canvas_for as canvas_for


def pipeline(options: Options) -> Pipeline:
    return box_pipeline("faster_rcnn", options)[0]
