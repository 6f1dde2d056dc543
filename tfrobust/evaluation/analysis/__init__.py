"""Computes the ranking, the gate and the verdict from the checks' per-image tables."""
