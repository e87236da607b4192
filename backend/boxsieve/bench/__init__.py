"""Benchmarks: the operators beside their peers, and behind Triton."""
