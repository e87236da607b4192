"""Clips, through PyAV: their frames as pictures, and pictures as a clip."""
