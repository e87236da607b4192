"""The released drawing, of detections that have only boxes."""

from collections.abc import Sequence

from PIL import Image

from boxsieve import client
from boxsieve.cli.client import Detection
from boxsieve.client import drawing


def draw_detections(photo: Image.Image, detections: Sequence[Detection]) -> None:
    """Draw on `photo`."""
    drawing.draw_detections(photo, [client.Detection(*each) for each in detections])
