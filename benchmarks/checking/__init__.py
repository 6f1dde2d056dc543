"""Benchmarks of the speed, memory use and input validation of `check`."""
