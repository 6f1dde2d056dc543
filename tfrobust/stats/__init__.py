"""Confidence intervals, hypothesis tests and seeded sampling, in NumPy."""
