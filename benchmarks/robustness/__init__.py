"""Benchmarks of the attacks and the corruptions."""
