"""Benchmarks of `export` and `monitor`."""
