"""Benchmarks of `train` and its callbacks."""
