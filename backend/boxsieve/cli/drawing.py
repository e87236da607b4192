"""A released import path."""

from boxsieve.client.drawing import draw_detections

__all__ = ["draw_detections"]
