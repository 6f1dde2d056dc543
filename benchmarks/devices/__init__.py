"""Benchmarks of accelerators."""
