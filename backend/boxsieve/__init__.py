"""Exact, fast proposals and non-maximum suppression on CUDA and CPU."""

__version__ = "0.1.0"
