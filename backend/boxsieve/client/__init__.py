"""Asking a server for detections, and showing them."""
