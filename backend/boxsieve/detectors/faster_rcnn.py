"""torchvision's Faster R-CNN."""

from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources.rcnn import box_pipeline
from boxsieve.detectors.sources.source import Source


def pipeline(source: Source) -> Pipeline:
    return box_pipeline("faster_rcnn", source)[0]
